"""Trains a tiny random model of each of transformers' causal language models on the general path.

A model is `equal` if its SFT loss and gradients are within 1e-4 of transformers', it completes a GRPO step,
and its greedy tokens are then those of the saved model. The exit status is 1 if any is wrong or crashes.
"""

import argparse
import multiprocessing
import os
import sys
import textwrap
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import transformers
from tools.families.trial import Outcome, quietly
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_HEADINGS = {
    "equal": "Equal to transformers",
    "refused": "Refused",
    "wrong": "Wrong",
    "crashed": "Crashed",
    "not run": "Not compared",
}


def page(outcomes: list[Outcome]) -> str:
    by_status = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda each: each.model_type):
        by_status[outcome.status].append(outcome)
    equal, ran = len(by_status["equal"]), len(outcomes) - len(by_status["not run"])
    summary = f"""`python -m tools.families` writes this page. Of the {len(outcomes)} causal language models
    in
        transformers {transformers.__version__}, transformers itself ran {ran} from a tiny random config. On
        the [general path](models.md#the-general-path), {equal} of those ({equal / max(ran, 1):.1%}) gave its
        SFT loss and gradients within 1e-4 on a CPU in float32, completed a GRPO step, and then decoded as
        their saved form does."""
    parts = ["# Model families", textwrap.fill(" ".join(summary.split()), 120, break_on_hyphens=False)]
    for status, heading in _HEADINGS.items():
        names = textwrap.fill(
            ", ".join(f"`{each.model_type}`" for each in by_status[status]), 120, break_on_hyphens=False
        )
        if status == "not run" and names:
            parts += [
                f"## {heading}",
                "transformers could not build or run the tiny model on token ids alone.",
                names,
            ]
        elif status == "equal":
            parts += [f"## {heading}", names]
        elif names:
            parts += [
                f"## {heading}",
                "\n".join(f"- `{each.model_type}`: {each.detail}" for each in by_status[status]),
            ]
    return "\n\n".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.families", description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="model_type", help="default: all")
    model_types = parser.parse_args().model_types or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := [name for name in model_types if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        parser.error(f"transformers has no causal language model named {unknown[0]!r}")
    outcomes = []
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        for outcome in pool.map(quietly, model_types):
            print(outcome.model_type, outcome.status, outcome.detail, file=sys.stderr)
            outcomes.append(outcome)
    print(page(outcomes))
    return int(any(outcome.status in ("wrong", "crashed") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
