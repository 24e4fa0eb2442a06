"""Looks into weights that are either in safetensors files or in memory."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open

from burnish.errors import BurnishError

Tensors: TypeAlias = list[str] | dict[str, torch.Tensor]


def shapes_of(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    if isinstance(tensors, dict):
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return {name: tuple(stored.get_shape()) for name, stored in _slices(tensors)}


def find_tensor(tensors: Tensors, *names: str) -> torch.Tensor | None:
    """The tensor under the first of these names that is there."""
    stored = tensors if isinstance(tensors, dict) else dict(_slices(tensors))
    return next((stored[name][:] for name in names if name in stored), None)


def _slices(paths: list[str]) -> Iterator[tuple[str, Any]]:
    for path in paths:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise BurnishError(f"{path} is damaged ({error}): fetch or save it again.") from error
        yield from ((name, file.get_slice(name)) for name in file.offset_keys())
