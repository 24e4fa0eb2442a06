"""Recognises a model's weights in its files by a sample of each tensor."""

import hashlib
import math
from collections.abc import Sequence

import torch
from safetensors import safe_open

from burnish.models.tensors import shapes_of

_SAMPLES_PER_TENSOR = 64


def sample_step(shape: Sequence[int]) -> int:
    """Every so many elements are sampled."""
    return math.prod(shape) // _SAMPLES_PER_TENSOR + 1


def stored_tensors(paths: list[str]) -> dict[str, torch.Tensor]:
    """They are mapped into memory, so only the elements that are used are read."""
    shapes_of(paths)  # It names a file that is damaged.
    files = [safe_open(path, framework="pt") for path in paths]
    return {name: file.get_tensor(name) for file in files for name in file.offset_keys()}


def fingerprint(paths: list[str]) -> str:
    """The same in float32 and bfloat16, in any number of shards, and with any head."""
    tensors = {
        name.removeprefix("model.").removeprefix("transformer."): tensor
        for name, tensor in stored_tensors(paths).items()
        if name.endswith(".weight") and name not in ("lm_head.weight", "score.weight")
    }
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.flatten()[:: sample_step(tensor.shape)].bfloat16().tolist()}".encode())
    return digest.hexdigest()
