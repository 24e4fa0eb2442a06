"""Lets a module call the engine's attention, matrix products and dropout, through autograd."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

from burnish import _engine
from burnish.models import patches
from burnish.models.general.overrides import Override, configs_of

_ATTENTION = "burnish"
# Any other tensor or number that an attention function gets, such as sinks or a cap, changes its result.
_HARMLESS_ARGUMENTS = ("position_ids", "cache_position", "use_cache", "logits_to_keep", "deterministic")


@dataclass
class PackedAttention:
    """transformers' attention function for one packed batch. `shapes` lists the calls that it has had."""

    call: _engine.ModuleCall
    shapes: list[tuple[int, int, int]] = field(default_factory=list)

    def overrides(self, module: torch.nn.Module) -> list[Override]:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, _dispatch)
        values = {"_attn_implementation_internal": _ATTENTION, "_burnish_attention": self}
        return [(vars(config), *pair) for config in configs_of(module) for pair in values.items()]

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **others: Any,
    ) -> torch.Tensor:
        """The inputs are [1, heads, tokens, width], and the result is [1, tokens, heads, width]."""
        for name, given in others.items():
            if name not in _HARMLESS_ARGUMENTS and (torch.is_tensor(given) or given):
                raise NotImplementedError(f"its attention takes {name}")
        # Latent attention has narrower values than keys. Zeros change no product.
        width = max(query.shape[3], value.shape[3])
        width += width % 2
        factor = (query.shape[3] ** -0.5 if scaling is None else scaling) * math.sqrt(width)
        parts = (query if math.isclose(factor, 1) else query * factor, key, value)
        padded = [
            one if one.shape[3] == width else functional.pad(one, (0, width - one.shape[3])) for one in parts
        ]
        qkv = torch.cat([one.to(value.dtype).squeeze(0).transpose(0, 1) for one in padded], 1).flatten(1)
        self.shapes.append(shape := (query.shape[1], key.shape[1], width))
        output: torch.Tensor = _Attention.apply(
            qkv.contiguous(), self.call, len(self.shapes) - 1, shape, sliding_window or 0
        )
        return output.view(1, len(qkv), -1, width)[..., : value.shape[3]]


def _dispatch(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **more: Any
) -> tuple[torch.Tensor, None]:
    more.pop("output_router_logits", None)
    if more.pop("is_causal", None) is False:
        raise NotImplementedError("its attention is not causal")
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    return module.config._burnish_attention(query, key, value, **more), None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: torch.Tensor, call: Any, index: int, shape: Any, window: int) -> Any:
        output, log_sum_exp = call.attend(index, qkv, shape, window)
        ctx.save_for_backward(qkv, output, log_sum_exp)
        ctx.call, ctx.arguments = call, (shape, window)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        result = ctx.call.attend_backward(gradients[0].contiguous(), *ctx.saved_tensors, *ctx.arguments)
        return result, None, None, None, None


def is_plain_linear(module: Any) -> bool:
    """Whether the module is exactly a matrix product, whose gradient nothing else needs to see."""
    return (
        type(module) is torch.nn.Linear
        and "forward" not in vars(module)
        and not any(patches.class_patches(torch.nn.Linear, torch.nn.Linear))
        and not any(hook for parameter in module.parameters() for hook in patches.gradient_hooks(parameter))
    )


def linear(call: _engine.ModuleCall, module: torch.nn.Linear, values: torch.Tensor) -> torch.Tensor:
    """The weight's gradient goes straight into its float32 sum, with no temporary of its size."""
    weight, bias = module.weight, module.bias
    rows = values.reshape(-1, values.shape[-1]).to(weight.dtype).contiguous()
    if torch.is_grad_enabled():
        output: torch.Tensor = _Linear.apply(rows, weight, bias, call)
    else:
        output = call.linear(rows, weight, bias)
    return output.view(*values.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: Any, call: Any) -> Any:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight, ctx.call = weight, call
        return call.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        gradient, weight, (rows,) = gradients[0].contiguous(), ctx.weight, ctx.saved_tensors
        for_rows = gradient.new_empty(len(gradient), weight.shape[1]) if ctx.needs_input_grad[0] else None
        if for_rows is not None:
            ctx.call.matmul(gradient, weight, for_rows, False)
        if rows is not None and weight.grad is not None:
            ctx.call.matmul(gradient.t(), rows, weight.grad, True)
        return for_rows, None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


def dropout(
    call: _engine.ModuleCall, keys: torch.Tensor, site: int, rate: float, values: torch.Tensor
) -> torch.Tensor:
    """A token's mask comes from its key, so it does not depend on how the batch is split."""
    if values.shape[:-1].numel() != keys.numel():  # These are not tokens, but an image's patches, say.
        return functional.dropout(values, rate)
    rows = values.reshape(keys.numel(), -1)
    dropped: torch.Tensor = _Dropout.apply(rows, lambda each: call.dropout(each, keys.flatten(), site, rate))
    return dropped.view(values.shape)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, drop: Any) -> Any:
        ctx.drop = drop
        return drop(rows.contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.drop(gradients[0].contiguous()), None
