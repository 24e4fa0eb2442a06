"""The config of on-policy distillation."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

import contextlib
from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.configs.declare import engine, option, refused
from burnish.configs.online import OnlineConfig
from burnish.configs.values import conform

_REWARDS = "use rewards in distillation"
_POLICY_LOSS = "use a policy loss in distillation"
_ROLLOUT = "divide a rollout among steps in distillation"


@dataclass
class DistillationConfig(OnlineConfig):
    """Options of on-policy distillation."""

    kind: ClassVar[str] = "distillation"
    usual_metric: ClassVar[str] = "loss"

    num_generations: int = 1

    beta: float = engine(
        1.0,
        "1 is the reverse KL divergence, 0 is the forward one, and between is their Jensen-Shannon mix.",
    )
    teacher_model_name_or_path: dict[str, Any] | str | None = option(
        None, "The teacher, or a dict of teachers from which a row's `teacher_id` chooses."
    )
    teacher_model_revision: str | None = option(None, "The branch, tag or commit of a teacher on the hub.")
    teacher_model_init_kwargs: dict[str, Any] | None = option(None, "As model_init_kwargs, for the teachers.")

    reward_weights: list[float] | None = refused(None, _REWARDS)
    reward_label: int | str | None = refused(None, _REWARDS)
    reward_timeout: float | None = refused(None, _REWARDS)
    overlong_buffer_len: int = refused(0, _REWARDS)
    overlong_penalty_factor: float = refused(1.0, _REWARDS)
    epsilon_high: float | None = refused(None, _POLICY_LOSS)
    policy_loss: str | None = refused(None, _POLICY_LOSS)
    generation_batch_size: int | None = refused(None, _ROLLOUT)
    steps_per_generation: int | None = refused(None, _ROLLOUT)

    def engine_options(self) -> dict[str, Any]:
        """As in TRL, a temperature in `generation_kwargs` is only for sampling."""
        return super().engine_options() | {"loss_temperature": self.temperature}

    def _normalize(self) -> None:
        super()._normalize()
        if isinstance(given := self.teacher_model_name_or_path, str) and given.lstrip().startswith("{"):
            with contextlib.suppress(ValueError):
                self.teacher_model_name_or_path = conform(given, dict)
