"""Writes an export's model card from the records of the runs that led to it."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from burnish.configs import TRAINER_CONFIGS
from burnish.evaluation import Evaluation
from burnish.export.origin import Origin
from burnish.models import ModelSource
from burnish.models.hub import ModelCard, markdown_table, plain_text, training_phrase
from burnish.trainers.hub import card_options, card_results

_OLLAMA = "For Ollama, in this folder:\n\n```sh\nollama create my-model\nollama run my-model\n```"


def export_card(
    name: str,
    source: ModelSource,
    origin: Origin,
    *,
    is_chat: bool,
    has_gguf: bool,
    evaluation: Evaluation | None,
    checks: Sequence[str],
) -> ModelCard:
    configs = {config.kind: config for config in TRAINER_CONFIGS}
    stages = [stage for stage in origin.stages if stage.record.get("trainer") in configs]
    phrases = [
        # A script names its data in the card, perhaps only after training.
        _training_in(stage.card)
        or (
            training_phrase(stage.record["trainer"], stage.record.get("dataset_names") or ())
            if stage in stages
            else ""
        )
        for stage in origin.stages
    ]
    sections = [_OLLAMA] * has_gguf
    if evaluation:
        cells = [[cell.strip() for cell in row] for row in evaluation.table()]
        compared = (
            ""
            if evaluation.baseline is None
            else f" The baseline is {plain_text(Path(evaluation.baseline).name)}."
        )
        sections += ["## Evaluation", plain_text(evaluation.summary()) + compared, markdown_table(cells)]
    adapter = " Its adapter is merged in." if source.lora else ""
    sections += [
        "## Export",
        " ".join([f"The weights are in {source.dtype}.{adapter}", *map(plain_text, checks)]),
    ]
    card = ModelCard(
        name=name,
        repository=None,
        kind="reward" if source.is_classifier else None,
        base=origin.base_name(),
        base_version={key: str(value) for key, value in origin.base.options.items()},
        is_adapter=False,
        datasets=list(
            dict.fromkeys(each for stage in stages for each in stage.record.get("dataset_names") or ())
        ),
        tags=[*(stage.record["trainer"] for stage in stages), *["gguf"] * has_gguf],
        options={},
        results={},
        is_chat=is_chat,
        training=", then".join(filter(None, phrases)),
        sections=sections,
    )
    if not stages:
        return card
    record = stages[-1].record
    lora = {f"lora_{key.removeprefix('lora_')}": value for key, value in (record.get("lora") or {}).items()}
    options = card_options(configs[record["trainer"]], record["options"]) | lora
    return dataclasses.replace(
        card,
        options=options,
        results=card_results(stages[-1].logs),
        prompt_format=record.get("dataset_prompt_format"),
    )


def _training_in(card: str) -> str:
    """Returns the `training_phrase` of a model card, or nothing."""
    found = re.search(r" trained with Burnish( .*)\.$", card, re.MULTILINE)
    return found[1] if found else ""
