"""Signs in a step's metrics that a run is not learning as its user thinks."""

from collections.abc import Mapping

from burnish.notices import notice

_EQUAL_REWARDS = "frac_reward_zero_std"
# What it means when each of these metrics reaches 1.
_MEANINGS = {
    "completions/clipped_ratio": "every completion was cut off at max_completion_length. "
    "If that goes on, raise it, or check that the model ends its answers",
    _EQUAL_REWARDS: "every group's rewards were equal, so no completion was better than another. "
    "If that goes on, check the reward function, or raise temperature or num_generations",
    "skipped_steps": "the loss or the gradient was not finite, so the update was left out. "
    "skipped_steps counts such steps",
    "out_of_memory_retries": "memory ran out, so the work was done again in smaller parts",
}


class Omens:
    """Tells of each sign once, the first time that it shows."""

    def __init__(self, *, has_groups: bool) -> None:
        self._untold = [name for name in _MEANINGS if has_groups or name != _EQUAL_REWARDS]

    def read(self, step: int, metrics: Mapping[str, float]) -> None:
        for name in [name for name in self._untold if metrics.get(name, 0) >= 1]:
            self._untold.remove(name)
            notice(f"in step {step}, {_MEANINGS[name]}.")
