"""Writes folders that transformers or PEFT load."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, cast

import torch

from burnish.errors import BurnishError
from burnish.models.live import LiveModel
from burnish.notices import notice
from burnish.ranks.joining import alone

Dtype = Literal["float32", "bfloat16", "float16"]
SHARD_BYTES = 5 * 10**9
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def make_writable(folder: Path) -> None:
    """Makes the folder, and proves that a file can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BurnishError(
            f"{folder} cannot be written ({error.strerror}): choose another folder."
        ) from error


def save_model(model: LiveModel, tokenizer: Any, folder: Path, *, merged: bool = False) -> None:
    """Writes the model, or its adapter alone unless `merged`. A failure leaves an earlier model as it was.

    If it is spread, all ranks must call this. Otherwise the first one writes, and needs no other.
    """
    mesh = model.placement.mesh
    ranks = mesh.ranks if mesh and model.engine.is_spread else alone()
    if mesh and not mesh.ranks.is_first and not model.engine.is_spread:
        return
    as_adapter = model.lora is not None and not merged
    dtype = cast(Dtype, model.source.dtype)
    with ExitStack() as held:

        def stage() -> str:
            make_writable(folder)
            check_spares_base(model, folder)
            with _saving_in(folder):
                return held.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".saving-"))

        def finish() -> None:
            with _saving_in(folder):
                describe_model(model, Path(staging), dtype, merged=merged)
                tokenizer.save_pretrained(staging)
                _move_into(folder, Path(staging))
                held.close()
            _set_aside(folder / ("config.json" if as_adapter else "adapter_config.json"))

        staging = ranks.on_first("saving the model", stage)
        if as_adapter:
            model.engine.save_adapter(staging)
        else:
            model.engine.save(staging, dtype, SHARD_BYTES)
        ranks.on_first("saving the model", finish)


@contextmanager
def _saving_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BurnishError(
            f"The model cannot be saved in {folder} ({error}): choose another folder."
        ) from error


def check_spares_base(model: LiveModel, folder: Path) -> None:
    base = model.lora and model.lora.base_model_name_or_path
    if base and folder.resolve() == Path(base):
        raise BurnishError(
            f"{folder} holds the adapter's base model, which must stay: choose another folder."
        )


def describe_model(model: LiveModel, folder: Path, dtype: Dtype, *, merged: bool = False) -> None:
    """Writes the configs that make a model, or an adapter, of the weights in the folder."""
    if model.lora is not None and not merged:
        settings = model.lora.peft_settings(model.config.model_type) | {"inference_mode": True}
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        return
    config = copy.deepcopy(model.config)
    config.dtype = getattr(torch, dtype)
    config.architectures = [_architecture(config.model_type, model.is_classifier)]
    if not model.is_classifier:
        config.tie_word_embeddings = model.engine.tied
        # Its `save_pretrained` refuses sampling values beside do_sample=False, which many hub models have.
        model.source.generation_config.to_json_file(folder / "generation_config.json")
    config.save_pretrained(folder)


def _architecture(family: str, is_classifier: bool) -> str:
    from transformers.models.auto import modeling_auto as auto

    scoring = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return str((scoring if is_classifier else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)[family])


def _move_into(folder: Path, staging: Path) -> None:
    written = {path.relative_to(staging) for path in staging.rglob("*") if path.is_file()}
    for path in written:
        (folder / path).parent.mkdir(exist_ok=True)
        (staging / path).replace(folder / path)
    if Path("config.json") in written:
        # An earlier save may have had other shards, or one file where this has several.
        for pattern in WEIGHT_FILES:
            for earlier in folder.glob(pattern):
                if Path(earlier.name) not in written:
                    earlier.unlink()


def _set_aside(config: Path) -> None:
    """A model's config beside an adapter's would make transformers load both, one of them out of date."""
    if config.exists():
        notice(f"{config} is from an earlier save, and is now {config.replace(f'{config}.old').name}")
