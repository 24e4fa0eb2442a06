"""Fits an adapter, new or trained, to the model under it."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from burnish.errors import BurnishError
from burnish.models.lora import Lora, disk_name
from burnish.models.modules import empty_module
from burnish.models.source import Source
from burnish.models.tensors import Tensors, shapes_of
from burnish.notices import notice

_EMBEDDINGS = {"gpt2": "wte"}


def choose_adapter(source: Source, peft_config: Any, *, scores: bool, grown: bool) -> Lora | None:
    """The adapter that the model came with, or the new one that `peft_config` asks for."""
    if peft_config is not None and source.lora is not None:
        raise BurnishError(
            "The model already has an adapter, and peft_config asks for another: "
            "leave out peft_config to train the first, or merge it into its base."
        )
    lora = source.lora if peft_config is None else Lora.read(peft_config, has_weights=False)
    if lora is None:
        return None
    family = source.config.model_type
    if grown and peft_config is not None:
        notice("the tokenizer has new tokens, so the embedding and head train beside the adapter")
        lora = lora.saving(_EMBEDDINGS.get(family, "embed_tokens"), *([] if scores else ["lm_head"]))
        lora = dataclasses.replace(lora, ensure_weight_tying=source.config.tie_word_embeddings and not scores)
    if scores and not (source.module and source.lora):
        lora = dataclasses.replace(lora.saving("score"), task_type="SEQ_CLS")
    files = source.files
    return dataclasses.replace(
        lora.fitted_to(family),
        task_type=lora.task_type or (None if scores else "CAUSAL_LM"),
        # An absolute path still finds the base from another working folder.
        base_model_name_or_path=str(Path(files.name).resolve()) if files.is_local else files.name or None,
        revision=files.options.get("revision"),
    )


def stored_rows(adapter: Tensors | None, *modules: str) -> int | None:
    """The height of the first of these modules that an adapter holds whole."""
    shapes = shapes_of(adapter or {})
    names = (disk_name(f"{module}.weight") for module in modules)
    return next((shapes[name][0] for name in names if name in shapes), None)


def resolve_adapter(lora: Lora, config: PreTrainedConfig, *, scores: bool) -> dict[str, Any]:
    """The engine's `lora` option."""
    with torch.device("meta"):
        return lora.engine_options(empty_module(config, classifier=scores))
