"""A user's own policy loss and advantage function, as the engine calls them."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from burnish.errors import BurnishError
from burnish.rewards.timeouts import describe_error

Tensors = Mapping[str, torch.Tensor]

_OWN_METRICS = re.compile(
    r"loss|policy_loss|grad_norm|learning_rate|epoch|step|num_tokens|entropy|kl|aux_loss"
    r"|reward(_std)?|frac_reward_zero_std|(rewards|completions|tools|time|memory)/.*"
)
UNDECLARED = (
    "policy_loss must say whether it is a sum over tokens: put @burnish.policy_loss(per_token=True) "
    "above the function, or per_token=False if it needs whole sequences."
)
_WHEN_GIVEN = {
    "ref_log_probs": "beta (in PPO, kl_coef) is above 0",
    "values": "PPO's critic is a head on the policy",
    "old_values": "the trainer is PPO",
    "returns": "the trainer is PPO",
}


@dataclass(frozen=True)
class PolicyLoss:
    """A policy-gradient loss of your own. `function` takes tensors by name, and returns each token's loss.

    If it is `per_token`, a token's loss depends on that token alone, and the tensors are [tokens]. Otherwise
    they are [sequences, longest], with a `mask`. It may also return a dict of per-token metrics.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    per_token: bool
    zero_without_advantage: bool = False  # If so, completions with no advantage skip the backward pass.
    includes_kl: bool = False  # If so, the engine adds no KL penalty.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def terms(self, tensors: Tensors) -> torch.Tensor:
        losses = self._evaluate(tensors)[0]
        if tensors["log_probs"].requires_grad and not losses.requires_grad:
            raise BurnishError(
                "policy_loss returned a tensor with no gradient. Compute it from log_probs, with torch."
            )
        return losses

    def metrics(self, tensors: Tensors) -> dict[str, float]:
        """Gets a whole update, before its optimizer step. So it also checks what the user has declared."""
        mask = tensors["mask"] > 0
        if mask.any():
            self._check_declaration(tensors)
        metrics = self._evaluate({name: values.clone() for name, values in tensors.items()})[1]
        if taken := [name for name in metrics if _OWN_METRICS.fullmatch(name)]:
            raise BurnishError(
                f"policy_loss returned the metric {taken[0]}, which the trainer logs. Rename it."
            )
        return {name: float(values[mask].mean()) for name, values in metrics.items()}

    def _check_declaration(self, tensors: Tensors) -> None:
        """A part of the update, padded differently, must have the same losses and gradients."""
        half = (len(tensors["mask"]) + 1) // 2
        part = {name: values[:half] for name, values in tensors.items()}
        if not self.per_token:
            part = {name: torch.nn.functional.pad(values, (0, 1)) for name, values in part.items()}
        whole = self._losses_and_gradients(tensors)
        found = self._losses_and_gradients(part)
        scale = whole.nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(found, whole[:, : found.shape[1]], 1e-3, 1e-5 * scale, equal_nan=True):
            unit, mend = (
                ("token", "Set per_token=False if it needs whole sequences")
                if self.per_token
                else ("sequence", "Leave the padding out by mask")
            )
            raise BurnishError(
                f"policy_loss gives a {unit} another loss or gradient in another micro-batch, so the result "
                f"would depend on memory. "
                f"{mend}, compute statistics of the batch in adv_estimator, and leave the averaging to "
                f"loss_type."
            )
        without = {**part, "advantages": torch.zeros_like(part["advantages"])}
        if self.zero_without_advantage and self._losses_and_gradients(without)[1:].nan_to_num().any():
            raise BurnishError(
                "policy_loss has a gradient where the advantage is 0. Leave out zero_without_advantage."
            )

    @torch.enable_grad()
    def _losses_and_gradients(self, tensors: Tensors) -> torch.Tensor:
        """[1 + the model's outputs, tokens]"""
        mask = tensors["mask"] > 0
        leaves = {
            name: tensors[name].clone().requires_grad_()
            for name in ("log_probs", "entropy", "values")
            if name in tensors
        }
        losses = self._evaluate({name: values.clone() for name, values in {**tensors, **leaves}.items()})[0][
            mask
        ]
        if not losses.requires_grad:
            return losses[None]
        gradients = torch.autograd.grad(losses.sum(), list(leaves.values()), materialize_grads=True)
        return torch.stack([losses.detach(), *(each[mask] for each in gradients)])

    def _evaluate(self, tensors: Tensors) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        # A loss that divides by the lengths must stay finite on the padding.
        result = _call("policy_loss", self.function, {**tensors, "lengths": tensors["lengths"].clamp(min=1)})
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        mask = tensors["mask"]
        if not isinstance(losses, torch.Tensor) or losses.shape not in (
            mask.shape,
            (len(mask), 1)[: mask.dim()],
        ):
            raise BurnishError(
                f"policy_loss returned {_described(losses)}, but must return each token's loss, of shape "
                f"{list(mask.shape)}. The engine averages them, as loss_type says."
            )
        try:
            return losses.float().expand_as(mask), {
                str(name): torch.as_tensor(values).float().expand_as(mask) for name, values in metrics.items()
            }
        except (AttributeError, RuntimeError, TypeError) as error:
            raise BurnishError(
                f"policy_loss must return its metrics as a dict of per-token tensors: {error}"
            ) from None


def policy_loss(
    *undeclared: Any,
    per_token: bool | None = None,
    zero_without_advantage: bool = False,
    includes_kl: bool = False,
) -> Callable[[Callable[..., Any]], PolicyLoss]:
    """A decorator that makes a function a `PolicyLoss`."""
    if undeclared or per_token is None:
        raise BurnishError(UNDECLARED)
    return lambda function: PolicyLoss(
        function, per_token=per_token, zero_without_advantage=zero_without_advantage, includes_kl=includes_kl
    )


@dataclass(frozen=True)
class AdvantageFunction:
    """`current` returns the function, which a script or a callback may replace."""

    current: Callable[[], Callable[..., Any]]

    def advantages(self, tensors: Tensors, num_generations: int) -> torch.Tensor:
        copies = {name: values.clone() for name, values in tensors.items()}
        result = _call("adv_estimator", self.current(), copies | {"num_generations": num_generations})
        mask = tensors["mask"]
        if not isinstance(result, torch.Tensor) or result.shape not in (mask.shape, mask.shape[:1]):
            raise BurnishError(
                f"adv_estimator returned {_described(result)}, but must return a tensor of shape "
                f"{list(mask.shape[:1])} or {list(mask.shape)}."
            )
        advantages: torch.Tensor = result.detach().to("cpu", torch.float32)
        is_used = (mask > 0) & ~tensors["rewards"].isnan()[:, None]
        if not advantages.reshape(len(mask), -1).expand_as(mask)[is_used].isfinite().all():
            raise BurnishError(
                "adv_estimator returned an advantage that is not finite. Does it divide by a deviation of 0?"
            )
        return advantages


def _call(option: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Passes the arguments that the function names, or all of them if it takes `**kwargs`."""
    parameters = inspect.signature(
        function.forward if isinstance(function, torch.nn.Module) else function
    ).parameters
    for name, each in parameters.items():
        if (
            name not in arguments
            and each.default is each.empty
            and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ):
            why = (
                f"is given only if {_WHEN_GIVEN[name]}" if name in _WHEN_GIVEN else "the engine does not give"
            )
            raise BurnishError(f"{option} takes `{name}`, which {why}. It can take: {', '.join(arguments)}.")
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    try:
        return function(
            **{name: value for name, value in arguments.items() if takes_all or name in parameters}
        )
    except Exception as error:
        raise BurnishError(f"{option} failed: {describe_error(error)}") from error


def _described(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"{value!r:.60}"
