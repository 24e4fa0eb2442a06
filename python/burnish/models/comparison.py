"""Compares a loaded model with the one that transformers and PEFT build from its config."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers import activations

from burnish.models import nested, patches
from burnish.models.config import architecture
from burnish.models.modules import base_of, named_parameters, unwrapped
from burnish.models.quantized_parameters import is_quantized

# These attributes may differ. Sizes are compared through the parameters' shapes, the engine applies
# `padding_idx` and LoRA's dropout, and a model's own dropout is off. The rest do not affect the result.
_IGNORED_ATTRIBUTES = frozenset(
    {
        *("vocab_size", "num_embeddings", "in_features", "out_features", "hidden_size", "intermediate_size"),
        *("num_labels", "padding_idx", "p", "inplace", "attention_dropout", "training", "name_or_path"),
        *("gradient_checkpointing", "layer_idx", "max_seq_len_cached", "original_max_seq_len", "loss_type"),
        *("reorder_and_upcast_attn", "all_tied_weights_keys", "peft_config", "kwargs", "kernel_config"),
        *("cast_input_dtype_enabled", "ephemeral_gpu_offload"),
        *("compute_dtype", "compute_type_is_set", "quant_state"),
        *("router_aux_loss_coef", "mrope_section", "rope_deltas"),
    }
)
_ADAPTER_SWITCHES = ("disable_adapters", "active_adapters")
_PLAIN = (bool, int, float, str, tuple, list, dict, type(None))
# Each of these classes computes the same function as the one that it maps to.
_EQUIVALENTS: dict[type, type] = {
    torch.nn.SiLU: activations.SiLUActivation,
    activations.GELUTanh: activations.NewGELUActivation,
    torch.nn.Identity: torch.nn.Dropout,
}


def differences(model: Any, expected: Any) -> Iterator[str]:
    """Yields each reason why `model` may compute something other than `expected`, which has no weights."""
    for name, module in model.named_modules():
        yield from (f"{name or 'the model'} {hook}" for hook in patches.module_hooks(module))
    yield from _wrapper_differences(model)
    methods: dict[type, list[str]] = {}
    configs = {id(expected.config)}
    for name, module, counterpart in _pairs("", base_of(model), expected):
        where, base = name or "the model", patches.library_class(module)
        if type(module) not in methods:
            methods[type(module)] = patches.called_methods(base)
            yield from patches.class_patches(type(module), base)
        found = [
            *_module_differences(module, counterpart, base),
            *patches.instance_patches(module, base, methods[type(module)]),
        ]
        yield from (f"{where} {difference}" for difference in found)
        if (config := vars(module).get("config")) is not None and id(config) not in configs:
            configs.add(id(config))
            built, wanted = (
                architecture(config),
                architecture(vars(counterpart).get("config", expected.config)),
            )
            yield from (
                _mismatch(f"{where} has config.{key}", built.get(key), wanted[key])
                for key in wanted
                if built.get(key) != wanted[key]
            )
    yield from _parameter_differences(base_of(model), expected)


def _wrapper_differences(model: Any) -> Iterator[str]:
    """Checks PEFT's model and tuner, which run between the caller and the base model."""
    wrapper = unwrapped(model)
    while wrapper is not base_of(model):
        base = patches.library_class(wrapper)
        yield from patches.class_patches(type(wrapper), base)
        yield from (f"the model {patch}" for patch in patches.instance_patches(wrapper, base, ["forward"]))
        wrapper = unwrapped(next(wrapper.children()))


def _pairs(name: str, module: Any, counterpart: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields each module with its name and its counterpart in the expected model."""
    inner = unwrapped(module)
    yield name, inner, counterpart
    for key, expected in counterpart._modules.items():
        child, child_name = inner._modules.get(key), f"{name}.{key}".lstrip(".")
        if child is not None and not nested.is_kept(child_name):
            yield from _pairs(child_name, child, expected)


def _module_differences(module: Any, counterpart: Any, base: type) -> Iterator[str]:
    kind = patches.library_class(counterpart)
    if parametrize.is_parametrized(module):
        yield f"has a parametrization of its {', '.join(module.parametrizations)}"
        return
    if _EQUIVALENTS.get(base, base) is not _EQUIVALENTS.get(kind, kind):
        yield f"is a {type(module).__name__} from {type(module).__module__}, not a {kind.__name__}"
        return
    children = {key for key, child in module._modules.items() if child is not None}
    yield from (f"has no module {key}" for key in counterpart._modules if key not in children)
    # A container runs all of its modules. Any other module runs only those that its code names.
    if isinstance(counterpart, torch.nn.ModuleList | torch.nn.ModuleDict):
        yield from (f"has the extra module {key}" for key in sorted(children - counterpart._modules.keys()))
    names = [key for key, value in vars(counterpart).items() if key[0] != "_" and isinstance(value, _PLAIN)]
    names += [key for key in _ADAPTER_SWITCHES if isinstance(getattr(kind, key, None), property)]
    for key in names:
        value, wanted = getattr(module, key, None), getattr(counterpart, key)
        if key == "lora_variant":  # Such as DoRA. These objects have no state.
            value, wanted = (
                [type(each) for each in (variants or {}).values()] for variants in (value, wanted)
            )
        if key not in _IGNORED_ATTRIBUTES and not (isinstance(value, _PLAIN) and value == wanted):
            yield _mismatch(f"has {key}", value, wanted)
    yield from _buffer_differences(module, counterpart)
    if hasattr(kind, "loss_function") and _loss_of(module) is not _loss_of(counterpart):
        yield "has a custom loss_function"


def _buffer_differences(module: Any, counterpart: Any) -> Iterator[str]:
    if names := [name for name in counterpart._buffers if name.endswith("inv_freq")]:
        # LongRoPE overwrites `inv_freq` in each call, with the original or the long frequencies.
        is_long = counterpart.rope_type == "longrope"
        used = ["original_inv_freq"] if is_long else [name for name in names if "original" not in name]
        exact = type(counterpart)(counterpart.config)
        for name in used:
            if not _is_rounding_of(getattr(module, name), getattr(exact, name)):
                yield f"has another {name} than the config's rope_parameters give"
    if "embed_scale" in counterpart._buffers and not _is_rounding_of(
        module.embed_scale, torch.tensor(counterpart.embedding_dim**0.5)
    ):
        yield "has another embed_scale than the config's hidden_size gives"


def _loss_of(model: Any) -> Any:
    """Returns the model's `loss_function` without its warning.

    No trainer uses a classifier's default loss.
    """
    from transformers.loss.loss_utils import LOSS_MAPPING

    default = LOSS_MAPPING["ForCausalLM"]
    chosen = LOSS_MAPPING.get(model.loss_type, default) if model.can_generate() else default
    loss = vars(model).get("_loss_function", chosen)
    return loss if patches.is_from_library(loss) else object()


def _is_rounding_of(values: torch.Tensor, exact: torch.Tensor) -> bool:
    """Whether a buffer equals `exact` after rounding, since casting a model casts its buffers too."""
    if values.is_meta or values.shape != exact.shape:
        return False
    roundings = (exact.to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16))
    return any(torch.allclose(values.float().cpu(), one.cpu(), rtol=1e-5, atol=0) for one in roundings)


def _parameter_differences(model: Any, expected: Any) -> Iterator[str]:
    wanted = dict(expected.named_parameters(remove_duplicate=False))
    first_names: dict[int, str] = {}
    others: dict[int, str] = {}
    for name, parameter in named_parameters(model):
        counterpart = wanted.pop(name, None)
        if counterpart is None:
            others[id(parameter)] = name
            continue
        first = first_names.setdefault(id(parameter), name)
        if is_quantized(parameter):
            continue  # The engine checks its shape.
        if parameter.shape != counterpart.shape:
            yield _mismatch(f"{name} has shape", list(parameter.shape), list(counterpart.shape))
        elif type(parameter) is not torch.nn.Parameter:
            yield f"{name} is a {type(parameter).__name__}, not a plain Parameter"
        elif parameter.is_meta:
            yield f"{name} is on the meta device, so it is offloaded or was never loaded"
        elif first != name and not name.startswith("lm_head."):
            yield f"{name} is the same parameter as {first}"
        yield from (f"{name} {hook}" for hook in patches.gradient_hooks(parameter))
    yield from (f"{name} is an extra parameter" for key, name in others.items() if key not in first_names)
    yield from (f"the parameter {name} is missing" for name in wanted)


def _mismatch(subject: str, value: Any, wanted: Any) -> str:
    return f"{subject}={value!r}, where the model's config gives {wanted!r}"
