"""Writes folders that transformers or PEFT load."""

import copy
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, cast

import safetensors.torch
import torch

from burnish.errors import BurnishError
from burnish.models.compatibility import save_config, save_tokenizer
from burnish.models.live import LiveModel
from burnish.ranks.joining import alone
from burnish.runs.contents import VALUE_HEAD

Dtype = Literal["float32", "bfloat16", "float16"]
SHARD_BYTES = 5 * 10**9


def make_writable(folder: Path) -> None:
    """Makes the folder, and proves that a file can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BurnishError(
            f"{folder} cannot be written ({error.strerror}): choose another folder."
        ) from error


def save_models(
    models: Mapping[str, LiveModel],
    tokenizer: Any,
    folder: Path,
    staging: Callable[[], AbstractContextManager[Path]],
    *,
    merged: bool,
) -> None:
    """Writes each model, or its adapter alone unless `merged`, in the subfolder that its key names.

    `staging` gives an empty folder, and moves its files into `folder` unless the block fails. If a model is
    sharded or pipelined, all ranks must call this. Otherwise the first one writes, and needs no other.
    """
    mesh = models[""].placement.mesh
    is_spread = any(model.engine.is_spread for model in models.values())
    if mesh and not mesh.ranks.is_first and not is_spread:
        return
    ranks, operation = mesh.ranks if mesh and is_spread else alone(), "saving the model"
    with _saving_in(folder), ExitStack() as held:

        def stage() -> str:
            with _saving_in(folder):
                staged = held.enter_context(staging())
                for name, model in models.items():
                    (staged / name).mkdir(exist_ok=True)
                    describe_model(model, staged / name, cast(Dtype, model.source.dtype), merged=merged)
                    save_tokenizer(tokenizer, staged / name)
            return str(staged)

        def finish() -> None:
            with _saving_in(folder):
                if value_head:
                    (staged / VALUE_HEAD).parent.mkdir()
                    (staged / VALUE_HEAD).write_bytes(safetensors.torch.save(value_head))
                held.close()

        staged = Path(ranks.on_first(operation, stage))
        for name, model in models.items():
            if model.engine.is_spread or ranks.is_first:
                _save_weights(model, staged / name, merged=merged)
        policy = models[""].engine
        names = sorted(name for name in policy.shapes() if name.startswith("value_head."))
        value_head = {name: policy.gather(name).to("cpu", torch.float32, copy=True) for name in names}
        ranks.on_first(operation, finish)


def _save_weights(model: LiveModel, folder: Path, *, merged: bool) -> None:
    if model.lora is not None and not merged:
        model.engine.save_adapter(str(folder))
    else:
        model.engine.save(str(folder), cast(Dtype, model.source.dtype), SHARD_BYTES)


@contextmanager
def _saving_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BurnishError(
            f"The model cannot be saved in {folder} ({error}): choose another folder."
        ) from error


def describe_model(model: LiveModel, folder: Path, dtype: Dtype, *, merged: bool = False) -> None:
    """Writes the configs that make a model, or an adapter, of the weights in the folder."""
    if not model.is_classifier:
        # Its `save_pretrained` refuses sampling values beside do_sample=False, which many hub models have.
        model.source.generation_config.to_json_file(folder / "generation_config.json")
    if model.lora is not None and not merged:
        settings = model.lora.peft_settings(model.config.model_type) | {"inference_mode": True}
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        return
    config = copy.deepcopy(model.config)
    for key in ("transformers_weights", "auto_map"):  # They name files that are not saved.
        vars(config).pop(key, None)
    config.dtype = getattr(torch, dtype)
    config.architectures = [_architecture(config.model_type, model.is_classifier)]
    if not model.is_classifier:
        config.tie_word_embeddings = model.engine.tied
    save_config(config, folder)


def _architecture(family: str, is_classifier: bool) -> str:
    from transformers.models.auto import modeling_auto as auto

    scoring = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return str((scoring if is_classifier else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)[family])
