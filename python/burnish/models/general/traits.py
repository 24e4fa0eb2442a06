"""Runs a module once it has its weights, and tells the engine what it can do and how much memory it takes."""

from collections.abc import Sequence
from typing import Any

import torch

from burnish.errors import BurnishError
from burnish.models.general import probe
from burnish.models.general.overrides import seeded
from burnish.models.general.runner import ModuleRunner, Pass
from burnish.models.general.structure import decoder_layers

_FLOAT_BYTES = 4
# Logits that the module computes itself are held beside their selection and their gradient.
_COPIES_OF_LOGITS = 3


def find_traits(
    runner: ModuleRunner,
    weights: Sequence[torch.Tensor],
    *,
    wants_own_loss: bool,
    router_aux_loss_coef: float | None,
) -> dict[str, Any]:
    """Returns the engine's `ModuleTraits`. It also tells the runner how to call the module."""
    forward, checks = runner.forward_pass, runner.probe
    with runner.with_weights(weights):
        checks.require_causal()
        runner.has_own_loss = wants_own_loss and checks.has_own_loss()
        if runner.has_own_loss:
            checks.failures["the fused head"] = "it has a loss of its own"
        head = None if runner.has_own_loss else checks.head()
        forward.intercepts_head = head is not None
        packs = checks.holds(probe.PACKING)
        runner.has_paged_cache = packs and not forward.is_classifier and checks.holds(probe.PAGED_CACHE)
        experts = _experts(runner, router_aux_loss_coef)
        saved_bytes = _saved_bytes_per_token(runner, weights[0].dtype)
    scale, cap = head or (1.0, 0.0)
    config, shapes = forward.config, checks.attention_shapes if runner.has_paged_cache else []
    layers, hidden = max(len(decoder_layers(forward.module)), 1), hidden_size(forward.base)
    logit_bytes = 0 if head or forward.is_classifier else _COPIES_OF_LOGITS * config.vocab_size * _FLOAT_BYTES
    input_bytes = hidden * _FLOAT_BYTES + logit_bytes // layers
    # A module's own cache is assumed to hold a key and a value of the hidden size in each layer.
    cached_values = sum(2 * heads * width for _, heads, width in shapes) or 2 * hidden * layers
    return {
        "has_fused_head": head is not None,
        "logit_scale": scale,
        "logit_cap": cap,
        "shares_prefixes": packs and not runner.has_own_loss and not runner.neftune_noise_alpha,
        "attention": shapes,
        "layers": layers,
        "layer_input_bytes": input_bytes,
        "layer_record_bytes": input_bytes + max(saved_bytes // layers, hidden * _FLOAT_BYTES),
        "layer_cache_bytes": -(-cached_values * weights[0].itemsize // layers),
        **_flops(forward.module, config, layers, hidden),
        **experts,
    }


def hidden_size(model: Any) -> int:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return int((model.get_input_embeddings().weight if head is None else head).shape[-1])


def _experts(runner: ModuleRunner, coefficient: float | None) -> dict[str, Any]:
    """As in TRL, the coefficient is the config's unless one is given."""
    forward, config = runner.forward_pass, runner.forward_pass.config
    coefficient = getattr(config, "router_aux_loss_coef", 0.0) if coefficient is None else coefficient
    none = {"router_aux_loss_coef": 0.0, "experts": 0, "experts_per_token": 0}
    is_dense = 0 in (vars(config).get(name) for name in ("num_local_experts", "num_experts"))
    if is_dense or not coefficient or forward.is_classifier or not hasattr(config, "output_router_logits"):
        return none
    try:
        shape = runner.probe.router_shape()
        if shape is None:  # None of its layers has experts.
            return none
        return {
            "router_aux_loss_coef": coefficient,
            "experts": shape[2],
            "experts_per_token": int(config.num_experts_per_tok),
        }
    except Exception as error:  # The module may fail in any way.
        raise BurnishError(
            f"The router logits of {type(forward.base).__name__} cannot be read ({type(error).__name__}: "
            f"{error}), so its balance loss cannot be computed. Set router_aux_loss_coef to 0."
        ) from error


def _saved_bytes_per_token(runner: ModuleRunner, dtype: torch.dtype) -> int:
    """Measures what autograd keeps. It also finds out whether bfloat16 needs autocast."""
    forward, call = runner.forward_pass, runner.probe.sample()
    tokens = call.sequences[0].tokens
    weights = {parameter.untyped_storage().data_ptr() for parameter in forward.module.parameters()}
    saved: dict[int, torch.Tensor] = {}

    def keep(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    for runner.needs_autocast in (False, True):
        try:
            with (
                seeded(0, forward.device),
                runner.running(Pass(call, call.sequences), training=True),
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
            ):
                forward.rows([tokens])
            break
        except RuntimeError as error:
            saved.clear()
            if dtype == torch.float32 or isinstance(error, torch.OutOfMemoryError):
                raise
            if runner.needs_autocast:
                raise BurnishError(
                    f"{type(forward.base).__name__} does not run in bfloat16 ({error}). Set bf16 to false."
                ) from error
    kept = (tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)
    return sum(kept) // len(tokens)


def _flops(module: Any, config: Any, layers: int, hidden: int) -> dict[str, Any]:
    """Counts the layers' matrices. Of a stack of experts, a token uses only some."""
    inside = {id(one): one for layer in decoder_layers(module) for one in layer.parameters() if one.dim() > 1}
    used = getattr(config, "num_experts_per_tok", None)

    def flops(one: torch.Tensor) -> int:
        is_stack = one.dim() == 3 and isinstance(used, int) and min(one.shape[1:]) >= used
        return 2 * (one[0].numel() * used if is_stack and used else one.numel())

    return {
        "layer_flops": max(sum(map(flops, inside.values())) // layers, 1),
        "layer_trained_flops": sum(flops(one) for one in inside.values() if one.requires_grad) // layers,
        "largest_matrix": max(
            (one.shape[-2:] for one in inside.values()), key=torch.Size.numel, default=(hidden, hidden)
        ),
    }
