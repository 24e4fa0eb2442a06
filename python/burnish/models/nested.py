"""A text model inside a model that also reads images. The engine runs the text model, and keeps the rest."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch

from burnish import _engine
from burnish.errors import BurnishError, UnsupportedModelError
from burnish.models.lora import LoraSettings
from burnish.models.quantized_parameters import is_quantized
from burnish.models.tensors import Tensors, stored_tensors

_KEPT = r"(model\.)?(visual|vision_tower|multi_modal_projector)(\..*)?"


def is_kept(name: str) -> bool:
    """Whether a module or a parameter is outside the text model."""
    return re.fullmatch(_KEPT, name.removeprefix("base_model.model.")) is not None


def by_any_name(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the parts of a kept tensor's name that differ between files and releases of transformers."""
    return {_common_name(name): value for name, value in tensors.items() if is_kept(name)}


def _common_name(name: str) -> str:
    return re.sub(r"^model\.|vision_model\.", "", name)


def for_text_model(lora: LoraSettings) -> LoraSettings:
    """Keeps a new adapter off the vision tower, where it would never get a gradient."""
    excluded = lora.exclude_modules
    if excluded and not isinstance(excluded, str):
        excluded = rf"(.*\.)?({'|'.join(map(re.escape, excluded))})"
    return dataclasses.replace(lora, exclude_modules=f"({excluded})|{_KEPT}" if excluded else _KEPT)


def require_text_adapter(adapter: Tensors | None) -> None:
    tensors = adapter if isinstance(adapter, dict) else stored_tensors(adapter or [])
    for name, tensor in tensors.items():
        if is_kept(name) and ".lora_A." not in name and tensor.any():
            raise UnsupportedModelError(f"The adapter's {name} is outside the text model.")


def share_kept_weights(
    parameters: Mapping[str, torch.nn.Parameter],
    engine: _engine.Model,
    device: torch.device,
    *,
    is_empty: bool,
) -> None:
    """Makes the engine save the module's tensors, with any edits. An empty module gets the engine's."""
    kept = engine.kept_weights
    stored_names = by_any_name({name: name for name in kept})
    for name, parameter in by_any_name(parameters).items():
        if ".lora_" in name or is_quantized(parameter):
            continue
        if name not in stored_names or (is_empty and kept[stored_names[name]].shape != parameter.shape):
            raise BurnishError(f"The model's weights have no {name} of the shape {list(parameter.shape)}.")
        value = kept[stored_names[name]] if is_empty else parameter.data
        parameter.data = value.to(
            device, value.dtype if engine.bf16 or engine.fp16 else torch.float32, copy=is_empty
        )
        kept[stored_names[name]] = parameter.detach()
    engine.kept_weights = kept
