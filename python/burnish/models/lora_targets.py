"""Finds the modules and the stacks of experts that an adapter changes, as the engine's `lora` option."""

import dataclasses
import re
import warnings
from typing import Any

import torch
from packaging.version import Version
from transformers import PreTrainedConfig

from burnish.errors import BurnishError, UnsupportedModelError
from burnish.models import modules, nested
from burnish.models.lora import LoraSettings, matches, weighted_modules

_HEADS = ("lm_head", "score")
_EXPERTS_PEFT = Version("0.20")  # Earlier releases transpose these adapters, or cannot load them.
_OF_EXPERTS = re.compile(r".*\.mlp\.(gate\.weight|experts\.(gate_up_proj|down_proj))")
_BY_PEFT = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")


def resolve_adapter(
    lora: LoraSettings, config: PreTrainedConfig, *, scores: bool
) -> tuple[LoraSettings, dict[str, Any]]:
    """Returns the settings as PEFT would save them, and the engine's option, which has full names."""
    model = modules.meta_module(config, classifier=scores)
    saved = lora.saved_modules(model)
    if outside := [name for name in saved if nested.is_kept(name)]:
        raise UnsupportedModelError(f"modules_to_save has {outside[0]}, which is outside the text model.")
    plain = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "ensure_weight_tying")
    options = {name: getattr(lora, name) for name in plain} | {"modules_to_save": saved}
    options["has_gaussian_init"] = lora.init_lora_weights == "gaussian"
    has_experts = any(_OF_EXPERTS.fullmatch(name) for name, _ in model.named_parameters())
    if has_experts or lora.target_parameters or lora.rank_pattern or lora.alpha_pattern:
        lora, targets = _targets_by_peft(lora, model)
        return lora, options | targets
    return lora, options | {"target_modules": _target_modules(lora, model, saved)}


def _target_modules(lora: LoraSettings, model: torch.nn.Module, saved: list[str]) -> list[str]:
    projections = _projections(model)
    if lora.target_modules == "all-linear":
        named = projections
    else:
        named = [name for name in weighted_modules(model) if matches(lora.target_modules, name)]
    targets = [
        name for name in named if name not in saved and _allows(lora, name) and not nested.is_kept(name)
    ]
    if not targets:
        raise BurnishError(
            f"target_modules={lora.target_modules!r} matches no module of this model: choose from "
            f"{_choices(projections)}, or use 'all-linear'. If the adapter is already trained, it is for "
            "another base model."
        )
    _require_built([name for name in targets if name not in projections], projections)
    return targets


def _targets_by_peft(lora: LoraSettings, model: torch.nn.Module) -> tuple[LoraSettings, dict[str, Any]]:
    """PEFT maps the names of experts' modules to their stacks, and doubles the rank of a fused stack."""
    projections = _projections(model)
    parameters = [name for name, _ in model.named_parameters()]
    for target in lora.target_parameters or ():
        if not any(matches([target], name) for name in parameters):
            raise BurnishError(
                f"{target!r} in target_parameters matches no parameter of this model. Experts have "
                "mlp.experts.gate_up_proj and mlp.experts.down_proj."
            )
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            wrapped = modules.with_adapter(model, lora)
    except ValueError as error:
        if "ParamWrapper" in str(error) and (lora.lora_dropout or lora.use_dora):
            mend = "lora_dropout to 0" if lora.lora_dropout else "use_dora to false"
            raise BurnishError(
                "The adapter's targets include experts or routers, on which PEFT allows neither dropout nor "
                f"DoRA. Set {mend}, or name only other modules, such as q_proj and v_proj, in target_modules."
            ) from error
        raise BurnishError(f"PEFT cannot add the adapter: {error}") from error
    targets: dict[str, Any] = {
        "target_modules": [],
        "target_parameters": [],
        "rank_pattern": {},
        "alpha_pattern": {},
    }
    for name, layer in model.named_modules():
        if not hasattr(layer, "lora_A") or nested.is_kept(name):
            continue
        parameter = getattr(layer, "parameter_name", None)
        target = ".".join(filter(None, [modules.plain_name(name), parameter]))
        targets["target_parameters" if parameter else "target_modules"].append(target)
        target = target.removesuffix(".weight")
        targets["rank_pattern"][target] = layer.r["default"]
        targets["alpha_pattern"][target] = layer.lora_alpha["default"]
    others = [name for name in targets["target_modules"] if name not in projections]
    _require_built(
        others + [name for name in targets["target_parameters"] if not _OF_EXPERTS.fullmatch(name)],
        projections,
    )
    if targets["target_parameters"] and Version(version := modules.import_peft().__version__) < _EXPERTS_PEFT:
        raise BurnishError(
            f"An adapter on experts needs PEFT {_EXPERTS_PEFT} or later, but {version} is installed. "
            "Run `pip install --upgrade peft`."
        )
    converted = LoraSettings.read(wrapped.peft_config["default"], has_weights=True)
    return dataclasses.replace(lora, **{name: getattr(converted, name) for name in _BY_PEFT}), targets


def _require_built(others: list[str], projections: list[str]) -> None:
    if others:
        raise UnsupportedModelError(
            f"target_modules includes {', '.join(others)}, but the native path adapts only "
            f"{_choices(projections)}.",
            "Train the others in full through modules_to_save.",
        )


def _choices(projections: list[str]) -> str:
    return ", ".join(sorted({name.rpartition(".")[2] for name in projections}))


def _projections(model: torch.nn.Module) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and name not in _HEADS and not nested.is_kept(name)
    ]


def _allows(lora: LoraSettings, name: str) -> bool:
    layers = lora.layers_to_transform
    chosen = [layers] if isinstance(layers, int) else layers
    in_layers = not chosen or any(f".{layer}." in name for layer in chosen)
    return in_layers and not matches(lora.exclude_modules, name)
