"""Temporary changes to a module, which last only while the engine runs it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedConfig

# A dictionary, such as an object's `vars`, with a key and its temporary value.
Override: TypeAlias = tuple[dict[str, Any], str, Any]

_ABSENT = object()
_DROPOUT_RATE = re.compile(r"(?!_).*(dropout|pdrop|layerdrop|drop_path|drop_rate|drop_prob).*")


@contextmanager
def overriding(overrides: Sequence[Override]) -> Iterator[None]:
    earlier = [(owner, key, owner.get(key, _ABSENT)) for owner, key, _ in overrides]
    for owner, key, value in overrides:
        owner[key] = value
    try:
        yield
    finally:
        for owner, key, value in earlier:
            if value is _ABSENT:
                owner.pop(key, None)
            else:
                owner[key] = value


@contextmanager
def using_weights(
    parameters: Sequence[torch.nn.Parameter],
    weights: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor | None] = (),
) -> Iterator[None]:
    """Points the parameters at these weights. Autograd then adds into `gradients`."""
    pairs = zip(parameters, weights, strict=True)
    moved = [(one, one.data, weight) for one, weight in pairs if one.data_ptr() != weight.data_ptr()]
    summed = [pair for pair in zip(parameters, gradients, strict=False) if pair[1] is not None]
    try:
        for parameter, _, weight in moved:
            parameter.data = weight
        for parameter, gradient in summed:
            parameter.grad = gradient
        yield
        for parameter, gradient in summed:
            # A hook may have replaced the tensor that autograd added into.
            if gradient is not None and parameter.grad is not None and parameter.grad is not gradient:
                gradient.copy_(parameter.grad)
    finally:
        for parameter, _ in summed:
            parameter.grad = None
        for parameter, data, _ in moved:
            parameter.data = data


def configs_of(module: torch.nn.Module) -> list[PreTrainedConfig]:
    found = (vars(each).get("config") for each in module.modules())
    return list({id(each): each for each in found if isinstance(each, PreTrainedConfig)}.values())


def mode(module: torch.nn.Module, *, training: bool) -> list[Override]:
    """Training or evaluation mode, without the model's own dropout, batch statistics or checkpointing."""
    overrides: list[Override] = []
    for each in module.modules():
        stays_off = isinstance(each, torch.nn.modules.batchnorm._BatchNorm) or "Drop" in type(each).__name__
        overrides.append((vars(each), "training", training and not stays_off))
        if isinstance(each, torch.nn.Dropout):  # Attention functions are given this rate.
            overrides.append((vars(each), "p", 0.0))
        if vars(each).get("gradient_checkpointing"):
            overrides.append((vars(each), "gradient_checkpointing", False))
    for owner in map(vars, (*module.modules(), *configs_of(module))):
        overrides += [(owner, key, 0.0) for key in dropout_rates(owner)]
    return overrides


def dropout_rates(attributes: dict[str, Any]) -> list[str]:
    """Returns the names of the attributes that are dropout rates above 0."""
    rates = (key for key, value in attributes.items() if isinstance(value, float) and value > 0)
    return [key for key in rates if _DROPOUT_RATE.fullmatch(key)]


def buffers_on(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> list[Override]:
    """Moves the buffers to the device that computes, and widens those in a 16-bit type other than `dtype`."""
    overrides: list[Override] = []
    for each in module.modules():
        for name, buffer in each._buffers.items():
            if buffer is None:
                continue
            is_narrow = buffer.is_floating_point() and buffer.itemsize == 2
            if (moved := buffer.to(device, dtype if is_narrow else buffer.dtype)) is not buffer:
                overrides.append((each._buffers, name, moved))
    return overrides


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Gives whatever is random in a module a seed, and leaves the script's generators as they were."""
    devices: Iterable[torch.device] = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
