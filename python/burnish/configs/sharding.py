"""Reads `fsdp` and `fsdp_config`, in any of the spellings that transformers and accelerate accept."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish.configs.accelerate import environment_options
from burnish.configs.base import OptionsError, unknown_option
from burnish.configs.values import conform, read_mapping

# These are in accelerate's order, since its files may give a strategy by number.
STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_TYPES: Mapping[str, Any] = {
    "sharding_strategy": str | None,
    "reshard_after_forward": bool | str | None,
    "cpu_offload": bool | None,
    "offload_params": bool | None,
    "activation_checkpointing": bool | None,
    "size": int | None,
}
# These choose among PyTorch's ways to wrap, prefetch, load and save. Burnish has only one of each.
_INERT = (
    *("version", "auto_wrap_policy", "transformer_layer_cls_to_wrap", "min_num_params"),
    *("backward_prefetch", "backward_prefetch_policy", "forward_prefetch", "limit_all_gathers"),
    *("use_orig_params", "sync_module_states", "cpu_ram_efficient_loading", "state_dict_type"),
    *("activation_checkpointing_offload", "xla_fsdp_settings", "xla_fsdp_v2", "xla_fsdp_grad_ckpt"),
)
_REFUSED = {"xla": "run on XLA", "ignored_modules": "leave modules out of the reduction of gradients"}


@dataclass(frozen=True)
class Sharding:
    """A sharding strategy. `size` ranks share one copy of the weights, or as the strategy says if unset."""

    strategy: str = "no_shard"
    size: int | None = None
    offload: bool = False
    activation_checkpointing: bool = False
    without_effect: tuple[str, ...] = ()

    @property
    def reshards_after_forward(self) -> bool:
        return self.strategy not in ("shard_grad_op", "hybrid_shard_zero2")


def read_sharding(fsdp: bool | list[str] | str | None, config: Mapping[str, Any] | str | None) -> Sharding:
    """Reads the strategy from the options or, if `fsdp` is unset, from `accelerate launch`'s variables."""
    given = _read_config(config)
    if fsdp is None and "fsdp" in (implied := environment_options(os.environ)):
        fsdp, given = implied["fsdp"], implied.get("fsdp_config", {}) | given
    words = words_of(fsdp if isinstance(fsdp, list | str) else str(bool(fsdp)))
    if words in ([], ["false"]):
        return Sharding(without_effect=("fsdp_config",) if given else ())
    known = (*STRATEGIES, "offload", "auto_wrap", "true")
    problems = [unknown_option(word, known, "fsdp") for word in words if word not in known]
    keys = (*_TYPES, *_INERT, *_REFUSED)
    problems += [unknown_option(key, keys, "fsdp_config") for key in given if key not in keys]
    values = {}
    for key, hint in _TYPES.items():
        try:
            values[key] = conform(given.get(key), hint)
        except ValueError as error:
            problems.append(f"fsdp_config's {key} {error}.")
    problems += [
        f"fsdp_config asks for {key}, but Burnish does not {unsupported}. Leave it out."
        for key, unsupported in _REFUSED.items()
        if given.get(key)
    ]
    if problems:
        raise OptionsError(*problems)
    return Sharding(
        _choose_strategy(words, values),
        values["size"] if (values["size"] or 0) > 0 else None,  # verl writes -1 for all ranks.
        bool("offload" in words or values["cpu_offload"] or values["offload_params"]),
        bool(values["activation_checkpointing"]),
        tuple(f"fsdp_config's {key}" for key in given if key in _INERT and _asks(key, given[key])),
    )


def words_of(value: list[str] | str) -> list[str]:
    return (value if isinstance(value, str) else " ".join(value)).replace(",", " ").lower().split()


def _asks(key: str, value: Any) -> bool:
    return not value if key == "use_orig_params" else bool(value)


def _choose_strategy(words: list[str], values: Mapping[str, Any]) -> str:
    named = list(dict.fromkeys(word for word in words if word in STRATEGIES))
    if len(named) > 1:
        raise OptionsError(f"fsdp names {' and '.join(named)}. Give one strategy.")
    names = {name: name for name in STRATEGIES} | {str(at + 1): name for at, name in enumerate(STRATEGIES)}
    names |= {"true": "full_shard", "false": "shard_grad_op"}
    for key in ("reshard_after_forward", "sharding_strategy"):
        if values[key] is not None:
            if (strategy := names.get(str(values[key]).lower())) is None:
                raise OptionsError(
                    f"fsdp_config's {key} is {values[key]!r}. Give true, false or one of "
                    f"{', '.join(STRATEGIES)}."
                )
            named.append(strategy)
    # `fsdp` or the older key chooses the strategy, and the newer key may still set resharding after forward.
    chosen = next((name for name in named if name not in STRATEGIES[:2]), None)
    keeps = str(values["reshard_after_forward"]).lower() == "false"
    if chosen:
        return "hybrid_shard_zero2" if chosen == "hybrid_shard" and keeps else chosen
    return "shard_grad_op" if "shard_grad_op" in named else "full_shard"


def _read_config(config: Mapping[str, Any] | str | None) -> dict[str, Any]:
    try:
        return {str(key).removeprefix("fsdp_"): value for key, value in read_mapping(config).items()}
    except ValueError as error:
        raise OptionsError(f"fsdp_config {error}.") from error
