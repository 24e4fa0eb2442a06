"""Finds what becomes of each name of the installed TRL's, and writes the tables of docs/moving.md.

Run it as `python -m tools.moving`. The tests walk the same names, and try each.
"""

import dataclasses
import importlib
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
import trl
from transformers.training_args import OptimizerNames

import burnish
from burnish import _engine
from burnish.configs.declare import Use, declarations, other_names
from burnish.trainers.compatibility import UNSUPPORTED_ARGUMENTS, CommonArguments

PAGE = Path(__file__).parents[1] / "docs/moving.md"
KINDS = ("SFT", "Reward", "DPO", "KTO", "GRPO", "RLOO")
CONFIGS = (*(f"{kind}Config" for kind in KINDS), "ModelConfig", "ScriptArguments", "DatasetMixtureConfig")
HONOURED, NOTICED, REFUSED = FATES = ("Honoured", "Accepted with a notice", "Refused")
CONDITIONAL = "Accepted on a condition"
_OF_USE = {Use.ENGINE: HONOURED, Use.PYTHON: HONOURED, Use.INERT: NOTICED, Use.REFUSED: REFUSED}
_START, _END = (
    "<!-- From here to the next such line is written by `python -m tools.moving`. -->",
    "<!-- End -->",
)


def field_fates(config: str) -> dict[str, str]:
    """Raises KeyError for a field that Burnish does not declare."""
    ours = getattr(burnish, config)
    declared, others = declarations(ours), other_names(ours)
    names = (field.name for field in dataclasses.fields(getattr(trl, config)) if field.init)
    helps = {name: declared[others.get(name, name)].help for name in names}
    return {name: CONDITIONAL if help.condition else _OF_USE[help.use] for name, help in helps.items()}


def argument_fates(kind: str) -> dict[str, str]:
    """Raises KeyError for an argument that the trainer neither takes nor refuses."""
    taken = [
        *inspect.signature(getattr(burnish, f"{kind}Trainer")).parameters,
        *CommonArguments.__annotations__,
    ]
    fates = dict.fromkeys(taken, HONOURED) | dict.fromkeys(UNSUPPORTED_ARGUMENTS, REFUSED)
    return {name: fates[name] for name in inspect.signature(getattr(trl, f"{kind}Trainer")).parameters}


def choices(kind: str) -> dict[str, list[str]]:
    """The words that TRL takes for each option that Burnish honours and that has a fixed set of them."""
    fields, fates = dataclasses.fields(getattr(trl, f"{kind}Config")), field_fates(f"{kind}Config")
    words = {field.name: list(field.metadata.get("choices") or ()) for field in fields}
    words["optim"] = [each.value for each in OptimizerNames]
    words["lr_scheduler_type"] = [each.value for each in transformers.SchedulerType]
    # Only the trainer's own branches list its losses.
    source = inspect.getsource(importlib.import_module(f"trl.trainer.{kind.lower()}_trainer"))
    branches = " ".join(re.findall(r'loss_type (?:== "\w+"|in \[.*?\])', source))
    if "loss_type" in words and not words["loss_type"]:
        words["loss_type"] = list(dict.fromkeys(re.findall(r'"(\w+)"', branches)))
    return {name: found for name, found in words.items() if found and fates.get(name) == HONOURED}


def try_word(kind: str, option: str, word: str) -> tuple[str, str]:
    """Its fate, and the message of a refusal."""
    needed = {"cosine_with_min_lr": "min_lr", "cosine_warmup_with_min_lr": "min_lr"}
    needed |= {"warmup_stable_decay": "num_decay_steps"}
    more: dict[str, Any] = {"lr_scheduler_kwargs": {needed[word]: 0}} if word in needed else {}
    more |= {"label_smoothing": 0.1} if word == "exo_pair" else {}
    more |= {"loss_type": "apo_zero_unpaired"} if (kind, option) == ("KTO", "train_sampling_strategy") else {}
    try:
        config = getattr(burnish, f"{kind}Config")(**{option: word}, eval_strategy="steps", **more)
        rewards = {"reward_names": ["reward"]} if hasattr(config, "num_generations") else {}
        _engine.check_options(config.kind, json.dumps(config.engine_options() | rewards))
    except (burnish.BurnishError, _engine.Error) as error:
        return REFUSED, str(error)
    return NOTICED if config.without_effect() else HONOURED, ""


def page() -> str:
    """The page as it should be: its prose, round fresh tables."""
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(_START)
    return "\n".join([before + _START, "", *_tables(), _END + rest.partition(_END)[2]])


def _tables() -> Iterator[str]:
    fields = {config: field_fates(config) for config in CONFIGS}
    yield "### Fields\n"
    rows = _factored(fields, CONFIGS[: len(KINDS)], "All six trainers' configs")
    yield from _table(rows, (HONOURED, NOTICED, CONDITIONAL, REFUSED))

    arguments = {f"{kind}Trainer": argument_fates(kind) for kind in KINDS}
    yield "### Trainers' arguments\n"
    yield from _table(_factored(arguments, arguments, "All six"), (HONOURED, REFUSED))

    yield "### Values\n"
    yield from _table(_word_fates(), FATES)


def _word_fates() -> dict[str, dict[str, str]]:
    """By option, and by trainer too where trainers differ."""
    by_option: dict[str, dict[str, dict[str, str]]] = {}
    for kind in KINDS:
        for option, words in choices(kind).items():
            fates = {word: try_word(kind, option, word)[0] for word in words}
            by_option.setdefault(option, {})[kind] = fates
    rows = {}
    for option, by_kind in by_option.items():
        for fates in by_kind.values():
            kinds = [kind for kind in by_kind if by_kind[kind] == fates]
            rows[f"`{option}`" + (f" of {', '.join(kinds)}" if kinds != list(by_kind) else "")] = fates
    return rows


def _factored(
    fates: Mapping[str, Mapping[str, str]], alike: Iterable[str], title: str
) -> dict[str, Mapping[str, str]]:
    """With a first row for what the `alike` share."""
    first, *rest = members = list(alike)
    shared = {
        name: fate for name, fate in fates[first].items() if all(fates[o].get(name) == fate for o in rest)
    }
    return {title: shared} | {
        f"`{owner}`": {name: fate for name, fate in own.items() if owner not in members or name not in shared}
        for owner, own in fates.items()
    }


def _table(rows: Mapping[str, Mapping[str, str]], columns: tuple[str, ...]) -> Iterator[str]:
    yield f"| | {' | '.join(columns)} |"
    yield "|---" * (len(columns) + 1) + "|"
    for title, fates in rows.items():
        cells = (", ".join(f"`{name}`" for name in sorted(fates) if fates[name] == fate) for fate in columns)
        yield f"| {title} | {' | '.join(cells)} |"
    yield ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
