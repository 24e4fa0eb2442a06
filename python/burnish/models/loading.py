"""Decides which LoRA adapter and which head a model is loaded with."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from burnish.errors import BurnishError, UnsupportedModelError
from burnish.models import nested
from burnish.models.files import ModelFiles, read_json
from burnish.models.lora import LoraSettings, disk_name
from burnish.models.modules import meta_module, reads_images
from burnish.models.source import ModelSource
from burnish.models.tensors import Tensors, fingerprint, shapes_of, stored_tensors
from burnish.models.tokens import load_tokenizer
from burnish.notices import notice
from burnish.runs.contents import VALUE_HEAD

_EMBEDDINGS = {"gpt2": "wte"}
Head: TypeAlias = Literal["language", "scores", "language_and_value"]
# The weights of these heads are ignored. The engine refuses any other weight that it does not expect.
_UNUSED_HEADS = {
    "language": ("score.", "v_head.", "value_head."),
    "scores": ("lm_head.", "v_head.", "value_head."),
    "language_and_value": ("score.", "v_head."),
}


def choose_adapter(
    source: ModelSource, peft_config: Any, *, scores: bool, tokens: int, is_native: bool = True
) -> LoraSettings | None:
    """Returns the adapter that the model came with, or the new one that `peft_config` asks for.

    `tokens` is the size of the tokenizer, or 0 if the model does not train.
    """
    lora = source.lora if peft_config is None else LoraSettings.read(peft_config, has_weights=False)
    if lora is None:
        return None
    _require_same_base(source, lora)
    if is_native and lora.unsupported:
        raise UnsupportedModelError(lora.unsupported, "Leave them out.")
    if is_native:
        lora = _with_added_tokens(lora, source, scores=scores, tokens=tokens)
        lora = lora.with_default_targets(source.config.model_type)
        if source.lora is None and reads_images(source.config):
            lora = nested.for_text_model(lora)
    if not (source.module and source.lora):
        lora = lora.with_modules_to_save("score") if scores and is_native else lora
        lora = dataclasses.replace(lora, task_type="SEQ_CLS" if scores else "CAUSAL_LM")
    files = source.files
    init_kwargs = dict(source.config_changes)
    if subfolder := files.options.get("subfolder"):
        init_kwargs["subfolder"] = subfolder
    if init_kwargs and tokens:
        notice(f"the adapter records {init_kwargs} for its base: to use it in PEFT, load the base with that")
    return dataclasses.replace(
        lora,
        task_type=lora.task_type or (None if scores else "CAUSAL_LM"),
        # An absolute path still finds the base from another working folder.
        base_model_name_or_path=str(Path(files.name).resolve()) if files.is_local else files.name or None,
        revision=files.options.get("revision") or (lora.revision if source.module else None),
        base_model_init_kwargs=init_kwargs or None,
        auto_mapping=None,
        base_quantization=_quantization_at_load(source),
    )


def _quantization_at_load(source: ModelSource) -> dict[str, Any] | None:
    """What gives the adapter's base from its files. It has no effect on files that are quantised already."""
    quantization = source.quantization
    if (
        quantization is None
        or quantization.quant_type == "fp8"
        or (quantization.is_stored and source.module is None)
    ):
        return None
    return quantization.to_dict()


def _require_same_base(source: ModelSource, lora: LoraSettings) -> None:
    """Checks the base's fingerprint, unless the user has named another base in the adapter's config."""
    record, name = lora.auto_mapping, lora.base_model_name_or_path
    if source.adapter_files is None or source.module is not None or not isinstance(record, dict):
        return
    expected = record.get("base_model_fingerprint") if record.get("base_model_name_or_path") == name else None
    if expected and expected != fingerprint(source.files.weights()):
        raise BurnishError(
            f"The adapter {source.name!r} was trained on weights that differ from those now in {name!r}. In "
            "its adapter_config.json, set base_model_name_or_path (or revision) to where those are, such "
            "as a folder in previous-runs, or remove auto_mapping to use it with the new weights."
        )


def _with_added_tokens(lora: LoraSettings, source: ModelSource, *, scores: bool, tokens: int) -> LoraSettings:
    """Adds the embedding and head to `modules_to_save` if the tokenizer has tokens that the base lacks."""
    config, is_new = source.config, source.lora is None
    tables = [_EMBEDDINGS.get(config.model_type, "embed_tokens"), *([] if scores else ["lm_head"])]
    saved = {name.rpartition(".")[2] for name in lora.modules_to_save or ()}
    missing = [name for name in tables if name not in saved]
    if tokens > source.text_config.vocab_size and is_new:
        missing = tables
    elif (
        not missing
        or (lora.ensure_weight_tying and len(missing) < len(tables) and config.tie_word_embeddings)
        or not _has_tokens_beyond_base(source, tokens)
    ):
        return lora
    notice("the tokenizer has new tokens, so the embedding and head are trained along with the adapter")
    # An existing PEFT model cannot have the two tied afterwards, and one that is already trained must be
    # kept.
    may_tie = is_new or (source.module is None and missing == tables)
    tied = config.tie_word_embeddings and may_tie and not scores
    return dataclasses.replace(lora.with_modules_to_save(*missing), ensure_weight_tying=tied)


def has_new_tokens(source: ModelSource, tokens: int) -> bool:
    """Whether a tokenizer of this size has tokens whose rows the base model has not learnt."""
    return tokens > source.text_config.vocab_size or _has_tokens_beyond_base(source, tokens)


def _has_tokens_beyond_base(source: ModelSource, tokens: int) -> bool:
    # An added pad token is never looked up or predicted, unless it also ends the text.
    config = source.text_config
    unused = {config.pad_token_id} if config.pad_token_id != config.eos_token_id else set()
    return bool(tokens and set(range(_base_tokens(source, tokens), tokens)) - unused)


def _base_tokens(source: ModelSource, tokens: int) -> int:
    """Returns the size of the base model's own tokenizer, or at least `tokens` if it has all of those.

    The embedding's size is no guide, since it may have spare rows or have been resized after loading.
    """
    files, rows = source.files, int(source.text_config.vocab_size)
    if source.module is not None:
        files = ModelFiles(files.name, {**files.options, "local_files_only": True})
    try:
        config, vocabulary = (files.find(name) for name in ("config.json", "tokenizer.json"))
    except BurnishError:
        if source.module is None:
            raise
        return rows  # A loaded model may have any name, or none.
    rows = min(rows, read_json(config).get("vocab_size", rows)) if config else rows
    # Reading the file is several times faster than building the tokenizer, which may add tokens to it.
    with contextlib.suppress(ValueError, KeyError):
        if vocabulary and tokens <= _stored_tokens(json.loads(vocabulary.read_bytes())):
            return min(rows, tokens)
    with contextlib.suppress(BurnishError):  # It may have been saved without a tokenizer.
        base = dataclasses.replace(source, files=files, adapter_files=None)
        return min(rows, len(load_tokenizer(base, source.trust_remote_code)))
    return rows


def _stored_tokens(tokenizer: dict[str, Any]) -> int:
    return max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in tokenizer["added_tokens"])])


def require_saved_modules(source: ModelSource, adapter: Tensors | None, *, scores: bool) -> None:
    """Checks that an adapter's file has the weights of every module in its `modules_to_save`."""
    if source.lora is None or source.module is not None or not source.lora.modules_to_save:
        return
    model = meta_module(source.config, classifier=scores)
    saved = source.lora.saved_modules(model)
    wanted = [
        name
        for name, _ in model.named_parameters(remove_duplicate=False)
        if name.rpartition(".")[0] in saved and not name.endswith(".bias")
    ]
    stored = shapes_of(adapter or {})
    if missing := [name for name in wanted if disk_name(name) not in stored]:
        raise BurnishError(
            f"The adapter {source.name!r} has no {', '.join(missing)}, which its modules_to_save lists: "
            "save the adapter again."
        )


def require_native_layout(adapter: Tensors | None) -> None:
    nested.require_text_adapter(adapter)
    if any(re.search(r"\.(experts\.\d+|block_sparse_moe)\.", name) for name in shapes_of(adapter or {})):
        raise UnsupportedModelError("The adapter has a module for each expert, as in transformers 4.")


def stored_rows(adapter: Tensors | None, *modules: str) -> int | None:
    """Returns the number of rows of the first of these modules that the adapter stores in full."""
    shapes = shapes_of(adapter or {})
    names = (disk_name(f"{module}.weight") for module in modules)
    return next((shapes[name][0] for name in names if name in shapes), None)


def check_head_weights(source: ModelSource, head: Head, weights: Tensors, adapter: Tensors | None) -> None:
    names = shapes_of(weights)
    if heads := [name for name in names if name.startswith(_UNUSED_HEADS[head])]:
        notice(f"{source.name!r} has weights of another head, which are not used: {', '.join(heads)}")
    if source.is_classifier and "score.weight" not in names and not stored_rows(adapter, "score"):
        raise BurnishError(
            f"{source.name!r} is a sequence classifier, but its weights have no score.weight, so its "
            "scores would be random: save it again with its head."
        )


def check_kind(source: ModelSource, head: Head, labels: int | None) -> None:
    """Checks that the model has this head or can be given it, and sets a classifier's `num_labels`."""
    if source.is_classifier and head != "scores":
        raise BurnishError(f"{source.name!r} is a sequence classifier, but a language model is needed.")
    if head != "scores":
        return
    if (
        source.module is None
        and not source.trust_remote_code
        and not _has_classifier(source.config.model_type)
    ):
        raise BurnishError(
            f"transformers has no sequence classifier for {source.config.model_type}: score with another "
            "family."
        )
    if source.module is not None and not source.is_classifier:
        raise BurnishError(
            "A reward or value model must be a sequence classifier: load it with "
            "AutoModelForSequenceClassification and num_labels=1, or give its name."
        )
    stored = (
        (stored_rows(source.adapter(), "score") or source.config.num_labels)
        if source.is_classifier
        else labels
    )
    if stored is None:
        raise BurnishError(f"{source.name!r} has no score head: train one with `burnish reward`.")
    if labels not in (None, stored):
        raise BurnishError(f"{source.name!r} has {stored} labels: give a model with num_labels={labels}.")
    source.config.num_labels = stored


def _has_classifier(family: str) -> bool:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as NAMES,
    )

    return family in NAMES


def stored_value_head(source: ModelSource) -> dict[str, torch.Tensor]:
    """Returns the value head that an earlier PPO run saved with the model, if there is one."""
    path = _value_head_file(source)
    return stored_tensors([path]) if path else {}


def with_value_head(source: ModelSource, weights: Tensors) -> Tensors:
    if isinstance(weights, dict):
        return weights | stored_value_head(source)
    return [*weights, *filter(None, [_value_head_file(source)])]


def _value_head_file(source: ModelSource) -> str | None:
    files = source.adapter_files or source.files
    path = files.find(VALUE_HEAD) if source.module is None or files.is_local else None
    return str(path) if path else None
