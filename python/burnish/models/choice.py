"""Chooses the path that a model runs on: the native one if that computes it exactly, else the general one."""

import json
import re
from typing import Any

from burnish import _engine
from burnish.errors import BurnishError, UnsupportedModelError
from burnish.logs.progress import task
from burnish.mesh import Mesh
from burnish.models import modules
from burnish.models.engine_model import EngineModel, LoadOptions
from burnish.models.source import ModelSource
from burnish.notices import notice


def load_model(source: ModelSource, load_options: LoadOptions, **arguments: Any) -> EngineModel:
    """Takes `EngineModel`'s arguments. The source's `model_impl` says which paths may be used."""
    is_frozen = not load_options.trainable or bool(source.lora or arguments.get("peft_config"))
    _require_fits_before_download(source, load_options, is_frozen=is_frozen)
    cause = "model_impl is transformers."
    if source.model_impl != "transformers":
        try:
            with task(f"Loading {source.name or 'the model'}"):
                return _noting_precision(EngineModel(source, load_options, **arguments))
        except UnsupportedModelError as error:
            if source.model_impl == "burnish":
                raise
            cause = error.cause
    if source.quantization or load_options.is_meta:
        raise BurnishError(
            f"{'Quantisation' if source.quantization else 'device_memory'} needs the native path. {cause}"
        )
    if source.model_impl != "transformers":
        notice(f"{source.name or 'the model'} runs on the general path, through transformers. {cause}")
    from burnish.models.general.model import GeneralModel  # This imports much of transformers.

    return _noting_precision(GeneralModel(source, load_options, **arguments))


def _noting_precision(model: EngineModel) -> EngineModel:
    if model.load_options.fp16 and not model.engine.fp16:
        dtype = str(model.dtype).removeprefix("torch.")
        notice(f"fp16 is for the native path on a GPU, and not for Gemma, so this model computes in {dtype}")
    return model


def load_classifier(
    source: Any, *, use_cpu: bool, bf16: bool | None, use_fused_kernels: bool = True, mesh: Mesh | None = None
) -> _engine.Model:
    """Loads a frozen sequence classifier natively, from a hub id, a folder, an adapter or a loaded model."""
    load_options = LoadOptions(
        use_cpu=use_cpu, bf16=bf16, use_fused_kernels=use_fused_kernels, trainable=False, mesh=mesh
    )
    source = ModelSource.of(source, model_impl="burnish").copied()
    return load_model(source, load_options, head="scores").engine


def _require_fits_before_download(source: ModelSource, load_options: LoadOptions, *, is_frozen: bool) -> None:
    """Weights that are already here are checked as they load, which needs no model to be built."""
    if source.module is not None or load_options.is_meta or not source.files.needs_download():
        return
    module = modules.meta_module(
        source.config, classifier=source.is_classifier, trust_remote_code=source.trust_remote_code
    )
    count = sum(parameter.numel() for parameter in module.parameters())
    frozen, trained = (count, 0) if is_frozen else (0, count)
    mesh = load_options.mesh.engine if load_options.mesh else None
    in_layers = (
        value for name, value in module.named_parameters() if re.search(r"\.\d+\.", name) and value.dim() > 1
    )
    quantizable = 0 if source.unsupported else sum(value.numel() for value in in_layers)
    options = load_options.engine_options(may_use_fp16=True)
    if source.quantization:
        options["quantization"] = source.quantization.engine_options([])
    _engine.require_fits(frozen, trained, quantizable, json.dumps(options), mesh)
