"""Restores frozen weights that a callback edited. The engine reads only trained weights from a checkpoint."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch

from burnish.errors import BurnishError
from burnish.models.engine_model import EngineModel
from burnish.models.files import ModelFiles, read_json
from burnish.models.lora import disk_name
from burnish.models.tensors import sample_step, stored_tensors


def frozen_checksums(model: EngineModel) -> dict[str, int]:
    """A checksum of a sample of each frozen weight, which is the same in any precision. All ranks call it."""
    trained = model.engine.shapes(only_trained=True)
    return {
        name: _checksum(model, name, shape)
        for name, shape in sorted(model.engine.shapes().items())
        if name not in trained
    }


def restore_frozen(model: EngineModel, checkpoint: Path, checksums: Mapping[str, int]) -> None:
    """Loads each frozen weight that differs from the checkpoint's `checksums`. All ranks call it."""
    edited = [name for name, now in frozen_checksums(model).items() if checksums.get(name, now) != now]
    stored = _stored_weights(model, checkpoint) if edited else {}
    shapes = model.engine.shapes()
    for name in edited:
        in_adapter = stored.get(disk_name(name))
        parts = model.stored_parts(stored, name, or_tied=False) if in_adapter is None else [in_adapter]
        if sum(part.numel() for part in parts) != math.prod(shapes[name]):
            raise BurnishError(
                f"{checkpoint} cannot be resumed: its frozen {name} had other values, which are not saved."
            )
        model.engine.assign(name, (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(shapes[name]))


def _checksum(model: EngineModel, name: str, shape: list[int]) -> int:
    return zlib.crc32(str(model.engine.sample(name, sample_step(shape)).bfloat16().tolist()).encode())


def _stored_weights(model: EngineModel, checkpoint: Path) -> Mapping[str, torch.Tensor]:
    if model.lora is None:
        return model.read_weights(ModelFiles(str(checkpoint)))
    name = read_json(checkpoint / "adapter_config.json")["base_model_name_or_path"]
    base = model.source.files if name == model.source.files.name else ModelFiles(name)
    return {**model.read_weights(base), **stored_tensors([str(checkpoint / "adapter_model.safetensors")])}
