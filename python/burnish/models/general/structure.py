"""Finds the parts of an arbitrary module: its weights, its layers, and what belongs to an adapter."""

import re
from typing import Any

import torch

from burnish.errors import BurnishError
from burnish.models import modules

# transformers' Trainer gives these no weight decay.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)")


def named_weights(module: Any) -> dict[str, torch.nn.Parameter]:
    """Returns the parameters that the engine holds, under the names that the native path would give them.

    PEFT's `original_module` weights stay in the module, since they run only when the adapter is disabled.
    """
    weights: dict[str, torch.nn.Parameter] = {}
    seen: set[int] = set()
    for name, parameter in (
        *modules.base_of(module).named_parameters(remove_duplicate=False),
        *module.named_parameters(),
    ):
        if id(parameter) in seen or modules.is_original(name):
            continue
        seen.add(id(parameter))
        if parameter.is_meta:
            raise BurnishError(f"{name} is on the meta device, so it is offloaded or was never loaded.")
        if type(parameter) is not torch.nn.Parameter:
            raise BurnishError(
                f"{name} is a {type(parameter).__name__}. The general path takes no quantised weights."
            )
        if parameter.is_floating_point() and parameter.numel():
            weights[name if modules.plain_name(name) in weights else modules.plain_name(name)] = parameter
    return weights


def adapter_parameters(module: Any) -> set[int]:
    """Returns the ids of the parameters that PEFT has added, including its copies for `modules_to_save`."""
    if not getattr(module, "peft_config", None):
        return set()
    name = modules.adapter_name(module)
    return {id(one) for key, one in module.named_parameters(remove_duplicate=False) if name in key.split(".")}


def adapter_dropouts(module: Any) -> list[torch.nn.Dropout]:
    suffix = f".{modules.adapter_name(module)}" if getattr(module, "peft_config", None) else None
    dropouts = ((name, each) for name, each in module.named_modules() if isinstance(each, torch.nn.Dropout))
    return [each for name, each in dropouts if suffix and name.endswith(suffix) and each.p > 0]


def decayed(module: Any) -> set[int]:
    """Returns the ids of the parameters that take weight decay."""
    norms = (each for each in module.modules() if isinstance(each, torch.nn.LayerNorm))
    exempt = {id(parameter) for each in norms for parameter in each.parameters()}
    return {id(one) for name, one in module.named_parameters() if not _NO_DECAY.search(name.lower())} - exempt


def kept_in_float32(module: Any) -> set[int]:
    """Returns the ids of the parameters that transformers keeps in float32 in a bfloat16 model."""
    names = {
        name
        for each in module.modules()
        for name in getattr(type(each), "_keep_in_fp32_modules_strict", None) or ()
    }
    return {
        id(one) for key, one in module.named_parameters() if any(f".{name}." in f".{key}." for name in names)
    }


def decoder_layers(module: Any) -> list[torch.nn.Module]:
    """Returns the layers that may be recomputed, those of an image encoder first."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers: list[torch.nn.Module] = []
    inside: set[torch.nn.Module] = set()
    for each in module.modules():
        if isinstance(each, GradientCheckpointingLayer) and each not in inside:
            layers.append(each)
            inside.update(each.modules())
    lists = [each for each in module.modules() if isinstance(each, torch.nn.ModuleList)]
    if layers or not lists:
        return layers
    largest = max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))
    return [layer for layer in largest if not isinstance(layer, torch.nn.ModuleList)]


def image_encoder(module: Any) -> torch.nn.Module | None:
    base = modules.base_of(module)
    encoder = base.get_encoder(modality="image")
    return None if encoder is base or encoder is base.base_model else encoder
