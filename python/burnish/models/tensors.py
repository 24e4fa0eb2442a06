"""Inspects and fingerprints weights that are either in safetensors files or in memory."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open

from burnish.errors import BurnishError

Tensors: TypeAlias = list[str] | dict[str, torch.Tensor]
_SAMPLES_PER_TENSOR = 64


def shapes_of(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    if isinstance(tensors, dict):
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return {name: tuple(stored.get_shape()) for name, stored in _slices(tensors)}


def without_layers(paths: list[str], kept: int) -> Tensors:
    """Returns the tensors, except those of the layers after the first `kept`."""
    layers = {name: re.search(r"\.(\d+)\.", name) for name in shapes_of(paths)}
    return {
        name: stored[...] for name, stored in _slices(paths) if not (at := layers[name]) or int(at[1]) < kept
    }


def with_vocabulary(tensors: Tensors, rows: int) -> Tensors:
    """Returns the tensors with the embedding and the head cut to this many rows."""
    stored = tensors if isinstance(tensors, dict) else dict(_slices(tensors))
    tables = ("embed_tokens.weight", "wte.weight", "lm_head.weight")
    return {name: one[...][:rows] if name.endswith(tables) else one[...] for name, one in stored.items()}


def _slices(paths: list[str]) -> Iterator[tuple[str, Any]]:
    for path in paths:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise BurnishError(f"{path} is damaged ({error}): fetch or save it again.") from error
        yield from ((name, file.get_slice(name)) for name in file.offset_keys())


def sample_step(shape: Sequence[int]) -> int:
    """Returns the stride at which a tensor of this shape is sampled."""
    return math.prod(shape) // _SAMPLES_PER_TENSOR + 1


def sample_of(parts: Sequence[torch.Tensor], step: int) -> torch.Tensor:
    """Returns every `step`th element of these tensors joined, and reads no others."""
    starts = itertools.accumulate((part.numel() for part in parts), initial=0)
    return torch.cat(
        [part.flatten()[-start % step :: step] for part, start in zip(parts, starts, strict=False)]
    )


def stored_tensors(paths: list[str]) -> dict[str, torch.Tensor]:
    """Memory-maps the tensors, so that only the elements that are used are read."""
    shapes_of(paths)  # This raises a clear error for a damaged file.
    files = [safe_open(path, framework="pt") for path in paths]
    return {name: file.get_tensor(name) for file in files for name in file.offset_keys()}


def fingerprint(paths: list[str]) -> str:
    """Hashes a sample of the weights. It does not depend on float32 or bfloat16, the shards or the head."""
    tensors = {
        name.removeprefix("model.").removeprefix("transformer."): tensor
        for name, tensor in stored_tensors(paths).items()
        if name.endswith(".weight") and name not in ("lm_head.weight", "score.weight")
    }
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.flatten()[:: sample_step(tensor.shape)].bfloat16().tolist()}".encode())
    return digest.hexdigest()
