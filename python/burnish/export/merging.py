"""Writes a model with its adapter merged in. On the native path, it holds one weight at a time."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from burnish import _engine
from burnish.errors import BurnishError, UnsupportedModelError
from burnish.models import EngineModel, LoadOptions, ModelSource, load_model
from burnish.models.files import ModelFiles
from burnish.models.loading import Head
from burnish.models.saving import SHARD_BYTES, Dtype, save_models, save_tokenizer, write_configs
from burnish.models.tensors import Tensors


class _OnMetaDevice(LoadOptions):
    """Unlike `is_meta`, this lets the engine see the weights' files, which decide tying and quantisation."""

    def engine_options(self, *, may_use_fp16: bool = False) -> dict[str, Any]:
        return super().engine_options() | {"device": "meta"}


class _StoredModel(EngineModel):
    """A native model whose weights stay in their files."""

    def _load(self, weights: Tensors, adapter: Tensors | None, vocab_size: int) -> _engine.Model:
        self._stored = weights, adapter
        return super()._load(weights, adapter, vocab_size)

    def write(self, folder: Path) -> None:
        dtype = cast(Dtype, self.source.dtype)
        write_configs(self, folder, dtype, merged=True)
        self.engine.save(str(folder), dtype, SHARD_BYTES, True, *self._stored)


def head_of(source: ModelSource) -> Head:
    return "scores" if source.is_classifier else "language"


def write_merged(source: ModelSource, processing_class: Any, folder: Path) -> None:
    """Writes the weights in the source's `dtype`, with their configs and the tokenizer."""
    options: dict[str, Any] = {"use_cpu": True, "bf16": False, "trainable": False}
    try:
        model = _StoredModel(source.copied(), _OnMetaDevice(**options), head=head_of(source))
    except UnsupportedModelError:
        # Only transformers and PEFT know this model's layout or this adapter's formula.
        general = load_model(source.copied(), LoadOptions(**options), head=head_of(source))
        try:
            general.require_mergeable()
        except BurnishError as error:
            raise BurnishError(str(error).replace("unset save_merged_model", "serve it with PEFT")) from error
        save_models({"": general}, processing_class, folder, lambda: nullcontext(folder), merged=True)
    else:
        model.write(folder)
        save_tokenizer(processing_class, folder)


def copy_sentencepiece_model(places: list[ModelFiles], folder: Path) -> None:
    """transformers no longer saves this file, but llama.cpp's converter needs it for some families."""
    for files in places:
        if path := files.find("tokenizer.model"):
            shutil.copyfile(path, folder / path.name)
            return
