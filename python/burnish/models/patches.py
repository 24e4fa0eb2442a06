"""Finds a script's own code in a model: hooks, and methods or functions that replace a library's."""

import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_LIBRARIES = (
    *("torch", "transformers", "peft", "accelerate", "trl", "kernels", "huggingface_hub", "burnish"),
    "bitsandbytes",
    *("fla", "causal_conv1d"),  # transformers uses their kernels for linear attention if they are installed.
    "contextlib",  # It wraps those libraries' context managers.
)
# Wrappers from these modules do not change the result of `forward`, apart from rounding.
_FORWARD_WRAPPERS = (
    *("transformers.", "kernels.", "peft.", "accelerate.hooks", "accelerate.utils.operations"),
    *("torch.amp.", "torch._dynamo.", "trl.trainer.utils"),
)
# These modules' hooks record outputs, offload activations, cast dtypes or average gradients over ranks.
_HOOK_MODULES = (
    *("transformers.utils.output_capturing", "transformers.trainer"),
    *("trl.models.activation_offloading", "trl.trainer.grpo_trainer"),
)
_DEVICE_HOOKS = ("AlignDevicesHook", "CpuOffload")
MODULE_HOOKS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
}


def global_hooks() -> Iterator[str]:
    for store, kind in MODULE_HOOKS.items():
        for hook in getattr(torch.nn.modules.module, f"_global{store}").values():
            yield f"the global {kind} {_name(hook)} applies to every module"


def module_hooks(module: torch.nn.Module) -> Iterator[str]:
    for store, kind in MODULE_HOOKS.items():
        for hook in getattr(module, store).values():
            if not _is_harmless_hook(hook):
                yield f"has the {kind} {_name(hook)}"
    if (chain := vars(module).get("_hf_hook")) is not None:
        for hook in getattr(chain, "hooks", [chain]):
            if _origin(hook) != "accelerate.hooks" or _name(hook) not in _DEVICE_HOOKS:
                yield f"has the accelerate hook {_name(hook)}"


def gradient_hooks(parameter: Any) -> Iterator[str]:
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        for hook in (hooks or {}).values():
            if not _is_harmless_hook(hook):
                yield f"has the gradient hook {_name(hook)}"


def is_from_library(value: Any) -> bool:
    return all(_origin(layer).partition(".")[0] in _LIBRARIES for layer in _wrapper_chain(value))


def library_class(module: torch.nn.Module) -> type:
    """Returns the module's class, or its nearest base class that a library defines."""
    return next(kind for kind in type(module).__mro__ if is_from_library(kind))


def class_patches(kind: type, base: type) -> Iterator[str]:
    """Yields the methods that were patched in the library class `base`, or overridden in its subclass."""
    owners = {"__init__": base} | dict.fromkeys(called_methods(base), kind)
    for name, owner in owners.items():
        method = inspect.getattr_static(owner, name)
        if not (_is_own_forward(method, base) if name == "forward" else is_from_library(method)):
            verb = "patched" if method is inspect.getattr_static(base, name) else "overridden"
            yield f"{owner.__name__}.{name} is {verb}"


def instance_patches(module: Any, base: type, methods: Iterable[str]) -> Iterator[str]:
    for name in methods:
        method = vars(module).get(name)
        if callable(method) and not (
            _is_harmless_forward(method, module, base) if name == "forward" else is_from_library(method)
        ):
            yield f"has its {name} replaced by {_name(method)}"


def function_patches(kind: type) -> Iterator[str]:
    """Yields the functions and classes that were replaced in the file that defines this class."""
    packages = {*_LIBRARIES, "typing", "typing_extensions", "collections", "dataclasses"}
    for name, value in vars(sys.modules[kind.__module__]).items():
        if callable(value) and any(
            _origin(one).partition(".")[0] not in packages for one in _wrapper_chain(value)
        ):
            yield f"{kind.__module__}.{name} is patched"


def called_methods(kind: type) -> list[str]:
    """Returns `forward`, the methods that call it, and the class's own methods that it calls."""
    *_, forward = _wrapper_chain(inspect.getattr_static(kind, "forward"))
    mentioned = forward.__code__.co_names if isinstance(forward, types.FunctionType) else ()
    own = [name for name in mentioned if not hasattr(torch.nn.Module, name)]
    methods = (types.FunctionType, property, staticmethod, classmethod)
    called = [name for name in own if isinstance(inspect.getattr_static(kind, name, None), methods)]
    return ["forward", "__call__", "_call_impl", *called]


def _is_harmless_forward(forward: Any, module: Any, base: type) -> bool:
    if getattr(forward, "__self__", module) is not module:
        return False
    *_, inner = _wrapper_chain(forward)
    if _origin(inner) in ("trl.trainer.grpo_trainer", "burnish.models.modules"):
        return True  # This is TRL's float32 head, or the stub from `block_weight_access`.
    if "_kernel_repo" in vars(module) and _name(inner).endswith(".forward"):
        return True  # transformers chose a hub kernel for this layer.
    return _is_own_forward(forward, base)


def _is_own_forward(forward: Any, base: type) -> bool:
    *wrappers, inner = _wrapper_chain(forward)
    if not isinstance(inner, types.FunctionType) or not is_from_library(inner):
        return False
    names = {"_forward_unimplemented", *(f"{kind.__qualname__}.forward" for kind in base.__mro__)}
    # Some releases of transformers run the rotary embedding under no_grad.
    allowed = _FORWARD_WRAPPERS + (("torch.utils._contextlib",) if "Rotary" in base.__name__ else ())
    return inner.__code__.co_qualname in names and all(_origin(one).startswith(allowed) for one in wrappers)


def _require_grad(module: Any, inputs: Any, output: Any) -> None:
    output.requires_grad_(True)


def _is_harmless_hook(hook: Any) -> bool:
    if not isinstance(hook, types.FunctionType):
        return False
    # Many scripts have their own copy of the hook of `enable_input_require_grads`.
    copies = (_require_grad, lambda module, inputs, output: output.requires_grad_(True))
    return _origin(hook) in _HOOK_MODULES or _instructions(hook) in map(_instructions, copies)


def _instructions(function: Any) -> object:
    code = function.__code__
    return code.co_code, code.co_names, code.co_consts


def _wrapper_chain(value: Any) -> list[Any]:
    """Returns a callable's wrappers from the outside in, followed by the callable itself."""
    layers: list[Any] = []
    while value is not None and not any(value is layer for layer in layers):
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        else:
            is_device_hook = (
                isinstance(value, functools.partial) and _origin(value.func) == "accelerate.hooks"
            )
            layers.append(value.func if is_device_hook else value)
            value = _wrapped(value)
    return layers


def _wrapped(wrapper: Any) -> Any:
    if isinstance(wrapper, types.FunctionType) and _origin(wrapper) == "trl.trainer.utils":
        # TRL's fused head claims to wrap the class's forward, but it calls the instance's.
        return inspect.getclosurevars(wrapper).nonlocals.get("original_forward")
    return None if isinstance(wrapper, type) else getattr(wrapper, "__wrapped__", None)


def _origin(value: Any) -> str:
    """Returns the module that defines this code. `functools.wraps` makes `__module__` unreliable for that."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def _name(value: Any) -> str:
    code = getattr(value, "__code__", None)
    return str(code.co_qualname.rpartition("<locals>.")[2] if code else type(value).__name__)
