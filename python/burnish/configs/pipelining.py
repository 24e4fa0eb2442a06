"""The flags of PaddleNLP's `pipeline_parallel_config`, and its rules for choosing a schedule."""

from dataclasses import dataclass
from typing import Any, Literal

from burnish.configs.base import Options, OptionsError, unknown_option
from burnish.configs.declare import option
from burnish.configs.sharding import words_of

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev")
ENGINE_WORDS = (
    *("best_unbalanced_scheduler", "forward_backward_overlap_scheduler", "enable_offload_queue"),
    "enable_timer",
)
# These flags have no effect: shapes come from the batch plan, a loss is scaled by its batch's tokens, and
# every transfer is separate and overlaps with compute.
INERT_WORDS = (
    *("disable_p2p_cache_shape", "enable_clear_every_step_cache", "enable_dynamic_shape"),
    *("disable_partial_send_recv", "enable_delay_scale_loss", "enable_release_grads"),
    *("enable_dp_comm_overlap", "enable_sharding_comm_overlap", "enable_overlap_p2p_comm"),
    "disable_batch_p2p_comm",
)
_WORDS = ("use_dualpipev", *ENGINE_WORDS, *INERT_WORDS)


@dataclass(kw_only=True)
class PipelineOptions(Options):
    """Options of a pipeline."""

    pipeline_parallel_degree: int = option(1, "The number of ranks in the pipeline.")
    virtual_pp_degree: int = option(1, "The number of stages on each rank, for interleaved and zero_bubble.")
    pipeline_schedule: (
        Literal["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev", "auto"] | None
    ) = option(
        None,
        "gpipe, 1f1b, interleaved, zero_bubble, zbv, dualpipev, or auto for the fastest that fits memory. "
        "Unset: by Paddle's rules.",
    )
    pipeline_parallel_config: list[str] | str | None = option(  # noqa: RUF009
        None, "PaddleNLP's flags, such as use_dualpipev or forward_backward_overlap_scheduler."
    )

    def pipeline_words(self) -> list[str]:
        return words_of(self.pipeline_parallel_config or "")

    def pipeline_options(self) -> dict[str, Any]:
        """Returns the engine's options. The schedule may be "auto". Paddle writes -1 for no pipeline."""
        words = self.pipeline_words()
        if unknown := [word for word in words if word not in _WORDS]:
            raise OptionsError(
                *(unknown_option(word, _WORDS, "pipeline_parallel_config") for word in unknown)
            )
        schedule = self.pipeline_schedule
        if "use_dualpipev" in words and schedule not in (None, "auto", "dualpipev"):
            raise OptionsError(
                f"pipeline_schedule is {schedule}, but pipeline_parallel_config has use_dualpipev. Give one."
            )
        degree = 1 if self.pipeline_parallel_degree == -1 else self.pipeline_parallel_degree
        counts = {"pipeline_parallel_degree": degree, "virtual_pp_degree": self.virtual_pp_degree}
        if few := [name for name, count in counts.items() if count < 1]:
            raise OptionsError(*(f"{name} must be at least 1, but is {counts[name]}." for name in few))
        schedule = "dualpipev" if "use_dualpipev" in words else schedule
        return counts | {"pipeline_schedule": schedule} | {word: word in words for word in ENGINE_WORDS}

    def without_effect(self) -> list[str]:
        return [*super().without_effect(), *(word for word in self.pipeline_words() if word in INERT_WORDS)]
