"""Quantised weights in a transformers model: bitsandbytes' own, and stand-ins for the engine's."""

import importlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from burnish import _engine
from burnish.errors import BurnishError
from burnish.models.quantization import Quantization


class DecodedOnUse(torch.Tensor):
    """A parameter that takes no memory. Each operation on it decodes the engine's weight afresh.

    Code that edits it goes through `.data`, as PEFT's merging does. That replaces it in its module by an
    ordinary parameter with the decoded values, so the engine's weight never changes.
    """

    weight: _engine.QuantizedWeight
    quantization: Quantization | None  # This is how it was made from its files.
    _owner: Callable[[], Any]
    _attribute: str

    @classmethod
    def place(
        cls,
        owner: torch.nn.Module,
        attribute: str,
        like: torch.Tensor,
        *,
        weight: _engine.QuantizedWeight,
        quantization: Quantization | None,
    ) -> None:
        self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=like.dtype, device=like.device)
        vars(self).update(
            weight=weight,
            quantization=quantization,
            _owner=weakref.ref(owner),
            _attribute=attribute,
            _is_param=True,
        )
        owner._parameters[attribute] = self  # type: ignore[assignment]

    def decoded(self) -> torch.Tensor:
        return self.weight.decode().to(self.device, self.dtype)

    def _equals(self, other: torch.Tensor) -> bool:
        return torch.equal(self.decoded(), other.to(self.device, self.dtype))

    def _as_parameter(self) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.decoded(), requires_grad=self.requires_grad)

    def _replacement(self) -> Any:
        parameters = self._owner()._parameters
        if parameters[self._attribute] is self:
            parameters[self._attribute] = self._as_parameter()
        return parameters[self._attribute]

    @property
    def data(self) -> Any:
        return self._replacement().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:
            self._replacement().data = value

    def data_ptr(self) -> int:
        return id(self)

    def __deepcopy__(self, _memo: Any) -> torch.nn.Parameter:
        return self._as_parameter()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_parameter().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Quantised parameter of the shape {list(self.shape)}"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function.overloadpacket is torch.ops.aten.set_ and args[1] is args[0]:
            return args[0]  # Registering a parametrization does this.
        if function is torch.ops.aten.copy_.default and isinstance(args[0], cls) and args[0]._equals(args[1]):
            return args[0]  # A model is loading its own state_dict.
        written = tree_leaves([args[:1], (kwargs or {}).get("out")]) if function._schema.is_mutable else []
        if any(isinstance(each, cls) for each in written):
            raise BurnishError(
                "A quantised weight cannot be changed in place. Edit its .data, which decodes it."
            )
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return function(*args, **kwargs)


def is_of_bitsandbytes(parameter: Any) -> bool:
    return type(parameter).__name__ == "Params4bit" and parameter.quant_state is not None


def is_quantized(parameter: Any) -> bool:
    return isinstance(parameter, DecodedOnUse) or is_of_bitsandbytes(parameter)


def stored_form(owner: torch.nn.Module, parameter: Any, name: str) -> dict[str, torch.Tensor]:
    """Returns the tensors that a checkpoint would have for a quantised parameter."""
    if isinstance(parameter, DecodedOnUse):
        return parameter.weight.stored()
    return {
        name + key.removeprefix("weight"): value for key, value in owner.state_dict().items() if key != "bias"
    }


def share_codes(parameter: Any, stored: Mapping[str, torch.Tensor], name: str) -> None:
    """Points a parameter of bitsandbytes at the engine's codes and scales, which frees its own."""
    if stored[name].device == parameter.device:
        parameter.data = stored[name].flatten().view(parameter.dtype).view(parameter.shape)
        parameter.quant_state.absmax = stored[f"{name}.absmax"]


def has_codes_of(parameter: Any, codes: torch.Tensor, original: torch.Tensor) -> bool:
    """Whether a parameter of bitsandbytes starts with the codes that a stored weight has or would get."""
    quantize_4bit = importlib.import_module("bitsandbytes.functional").quantize_4bit
    count, state = 1024, parameter.quant_state
    ours = codes.flatten().view(torch.uint8)[:count].cpu()
    if original.shape[-1] == 1:
        return torch.equal(ours, original.flatten().view(torch.uint8)[:count])
    matrices = (each for each in (original, original.t()) if each.shape == state.shape)
    starts = (each[: 2 * count].flatten()[: 2 * count].to(parameter.device, state.dtype) for each in matrices)
    return any(
        torch.equal(ours, quantize_4bit(start, quant_type=state.quant_type)[0].flatten().cpu())
        for start in starts
    )


def imitate_layers(model: torch.nn.Module, expected: torch.nn.Module, names: list[str]) -> None:
    """Gives a model on `meta` bitsandbytes' layers in these places, for a comparison with `model`."""
    if not names:
        return
    bitsandbytes = importlib.import_module("bitsandbytes")
    for name in names:
        dense: Any = expected.get_submodule(name)
        sizes = (
            (dense.in_features, dense.out_features) if hasattr(dense, "in_features") else dense.weight.shape
        )
        layer = bitsandbytes.nn.Linear4bit(*sizes, bias=dense.bias is not None, device="meta")
        # PEFT decodes the weight when it adds DoRA.
        codes, layer.weight.quant_state = bitsandbytes.functional.quantize_4bit(layer.weight.data)
        layer.weight.data, layer.weight.bnb_quantized = codes, True
        expected.set_submodule(name, layer)
    vars(expected)["is_loaded_in_4bit"] = getattr(model, "is_loaded_in_4bit", False)
