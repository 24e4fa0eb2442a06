"""Saves a module through transformers and PEFT, which know the names that its files must have."""

import copy
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import GenerationConfig

from burnish.errors import BurnishError
from burnish.models import modules
from burnish.models.config import with_older_rope_keys
from burnish.models.files import read_json
from burnish.models.general.overrides import Override, configs_of, overriding, using_weights
from burnish.models.general.structure import adapter_parameters, named_weights
from burnish.models.lora import LoraSettings, disk_name

_BASE_RECORD = ("base_model_name_or_path", "revision", "auto_mapping", "base_model_init_kwargs")


def write_model(
    module: Any,
    weights: Mapping[str, torch.Tensor],
    folder: Path,
    dtype: torch.dtype,
    *,
    merged: bool,
    kept: Mapping[str, torch.Tensor],
) -> None:
    """Writes the model without its adapter, or with it `merged` in. `weights` replace the module's own.

    `kept` are tensors of its files that the module lacks.
    """
    base, named = modules.base_of(module), named_weights(module)
    with using_weights(list(named.values()), [weights[name] for name in named]):
        state = _base_state(_merged(module) if merged and adapter_parameters(module) else module, dtype)
    is_tied = _tie_equal_weights(state, getattr(base, "all_tied_weights_keys", None) or {})
    state |= {name: value.to(dtype) for name, value in kept.items()}
    # transformers refuses some generation configs that it loads, and would save an adapter that it added.
    plain: list[Override] = [
        (vars(base), "generation_config", GenerationConfig()),
        (vars(base), "_hf_peft_config_loaded", False),
    ]
    plain += [
        (vars(config), key, vars(config).get(key))
        for config in configs_of(base)
        for key in ("dtype", "architectures")
    ]
    if not is_tied:
        plain += [(vars(config), "tie_word_embeddings", False) for config in configs_of(base)]
    with overriding(plain), warnings.catch_warnings(action="ignore"):
        base.save_pretrained(folder, state_dict=state)
    config = _with_dtype(
        with_older_rope_keys(read_json(folder / "config.json")), str(dtype).removeprefix("torch.")
    )
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def require_mergeable(module: Any) -> None:
    """Tries to merge one layer of each kind, so that a run is refused before it trains."""
    for config in getattr(module, "peft_config", {}).values():
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise BurnishError(
                f"A {type(config).__name__} adapter cannot be merged: unset save_merged_model."
            )
    kinds = {(type(layer), tuple(dict(layer.named_parameters()))): layer for layer in _adapted_layers(module)}
    for layer in kinds.values():
        _merged(layer)


def _adapted_layers(module: torch.nn.Module) -> list[Any]:
    layer_class = modules.import_peft().tuners.tuners_utils.BaseTunerLayer
    return [each for each in module.modules() if isinstance(each, layer_class)]


def _merged(module: Any) -> Any:
    """Merges a copy, since PEFT's merge changes weights and modules in place."""
    merged = _untied_copy(module)
    try:
        with torch.no_grad():
            for layer in _adapted_layers(merged):
                layer.merge()
    except (RuntimeError, ValueError, TypeError) as error:
        raise BurnishError(f"PEFT cannot merge this adapter ({error}): unset save_merged_model.") from error
    return merged


def _untied_copy(module: torch.nn.Module) -> Any:
    """Each use of a tied weight gets its own float32 copy on the host: an adapter may change only one."""
    copied = object.__new__(type(module))
    attributes = vars(module).items()
    vars(copied).update(
        {key: copy.copy(one) if isinstance(one, dict | list | set) else one for key, one in attributes}
    )
    for name, child in module._modules.items():
        copied._modules[name] = child if child is None else _untied_copy(child)
    for name, one in module._parameters.items():
        if one is not None and one.is_floating_point():
            copied._parameters[name] = torch.nn.Parameter(one.detach().to("cpu", torch.float32, copy=True))
    return copied


def _tie_equal_weights(state: dict[str, torch.Tensor], tied: Mapping[str, str]) -> bool:
    """Returns whether all the pairs that the model ties are still equal."""
    pairs = [(target, source) for target, source in tied.items() if target in state and source in state]
    is_tied = all(torch.equal(state[target], state[source]) for target, source in pairs)
    state.update({target: state[source] if is_tied else state[target].clone() for target, source in pairs})
    return is_tied


def write_adapter(module: Any, weights: Mapping[str, torch.Tensor], folder: Path, lora: LoraSettings) -> None:
    peft, named, name = modules.import_peft(), named_weights(module), modules.adapter_name(module)
    values = [weights[key].to(next(module.buffers(), weights[key]).device) for key in weights]
    with using_weights([named[key] for key in weights], values), torch.no_grad():
        state = peft.get_peft_model_state_dict(module, adapter_name=name, save_embedding_layers=False)
    prefixed = (lambda key: key) if hasattr(module, "get_base_model") else disk_name
    tensors = {prefixed(key): value.to("cpu", copy=True).contiguous() for key, value in state.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = module.peft_config[name].to_dict() | {"inference_mode": True}
    settings |= {key: getattr(lora, key) for key in _BASE_RECORD if getattr(lora, key) or key in settings}
    if lora.has_own_base and "init_lora_weights" in settings:
        settings["init_lora_weights"] = True  # PiSSA and its kind have already changed that base.
    text = json.dumps(settings, indent=2, sort_keys=True, default=sorted)
    (folder / "adapter_config.json").write_text(text + "\n", encoding="utf-8")


def _base_state(module: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    base, added = modules.base_of(module), adapter_parameters(module)
    adapter = modules.adapter_name(module) if added else None
    state: dict[str, torch.Tensor] = {}
    converted: dict[int, torch.Tensor] = {}  # Tied weights stay one tensor, which transformers saves once.
    for name, value in base.state_dict(keep_vars=True).items():
        is_copy = ".modules_to_save." in name
        if modules.is_original(name) or (adapter in name.split(".") and not is_copy):
            continue
        if id(value) not in converted:
            converted[id(value)] = value.detach().to(
                "cpu",
                dtype if isinstance(value, torch.nn.Parameter) and value.is_floating_point() else None,
                copy=True,
            )
        state[modules.plain_name(name)] = converted[id(value)]
    return state


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    nested = {
        key: _with_dtype(value, dtype)
        for key, value in config.items()
        if isinstance(value, dict) and "dtype" in value
    }
    return config | nested | {"dtype": dtype}
