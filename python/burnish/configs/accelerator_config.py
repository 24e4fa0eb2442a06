"""Reads transformers' `accelerator_config`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from burnish.configs.base import OptionsError, unknown_option
from burnish.configs.values import conform, read_mapping

# transformers' Trainer decides by itself when to reduce gradients and to step the schedule.
_ACCUMULATION_KEYS = ("num_steps", "sync_each_batch", "sync_with_dataloader", "adjust_scheduler")


def as_mapping(config: Any) -> Any:
    """Converts transformers' own object to its non-default fields, or to None if it has none."""
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        return config
    pairs = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {field.name: value for field, value in pairs if value != field.default} or None


@dataclass(frozen=True)
class AcceleratorConfig:
    """The parsed settings. Every rank reads each whole batch, so rows are never repeated or dispatched."""

    split_batches: bool = False
    use_seedable_sampler: bool = True
    gradient_accumulation_kwargs: dict[str, Any] | None = None
    dispatch_batches: bool | None = None
    even_batches: bool = True
    non_blocking: bool = False
    use_configured_state: bool = False

    @classmethod
    def read(cls, config: Any) -> Self:
        hints = {field.name: field.type for field in dataclasses.fields(cls)}
        try:
            given = read_mapping(as_mapping(config))
        except ValueError as error:
            raise OptionsError(f"accelerator_config {error}.") from error
        if unknown := [key for key in given if key not in hints]:
            raise OptionsError(*(unknown_option(str(key), hints, "accelerator_config") for key in unknown))
        return cls(**{key: _typed(key, value, hints[key]) for key, value in given.items()})

    def options(self) -> dict[str, Any]:
        """Returns the trainer's options that this sets. transformers' Trainer leaves num_steps at 1."""
        steps = _typed("num_steps", (self.gradient_accumulation_kwargs or {}).get("num_steps"), int | None)
        return {} if steps in (None, 1) else {"gradient_accumulation_steps": steps}

    def without_effect(self) -> list[str]:
        changed = dict(as_mapping(self) or {})
        changed |= changed.pop("gradient_accumulation_kwargs", {})
        return [f"accelerator_config's {key}" for key in changed if key != "num_steps"]

    def problems(self, replicas: int) -> list[str]:
        problems = [
            unknown_option(str(key), _ACCUMULATION_KEYS, "accelerator_config's gradient_accumulation_kwargs")
            for key in self.gradient_accumulation_kwargs or {}
            if key not in _ACCUMULATION_KEYS
        ]
        if self.split_batches and replicas > 1:
            problems.append(
                "accelerator_config sets split_batches, but in Burnish per_device_train_batch_size is always "
                f"each replica's. Leave it out, and divide the batch sizes by {replicas}."
            )
        if not self.use_seedable_sampler:
            problems.append(
                "accelerator_config turns use_seedable_sampler off, but Burnish always orders the rows by "
                "data_seed or seed. Leave it out."
            )
        return problems


def _typed(key: str, value: Any, hint: Any) -> Any:
    try:
        return conform(value, hint)
    except ValueError as error:
        raise OptionsError(f"accelerator_config's {key} {error}.") from error
