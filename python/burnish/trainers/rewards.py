"""The reward functions of an RL trainer, and what they have logged since the last log."""

import statistics
from collections.abc import MutableSequence, Sequence
from pathlib import Path
from typing import Any

from burnish.agents import Agent
from burnish.errors import BurnishError
from burnish.generation import Sampler
from burnish.mesh import Mesh
from burnish.rewards.scorer import DatasetRewards, Scorer, as_list

Rows = list[dict[str, Any]]


class RewardWeights(MutableSequence[float]):
    """`trainer.reward_weights`: a view of the option, followed by a 1 for each environment's reward."""

    def __init__(self, trainer: Any, environments: int) -> None:
        self._trainer, self._fixed = trainer, [1.0] * environments

    def tolist(self) -> list[float]:
        given = self._trainer.args.reward_weights
        return [*given, *self._fixed] if given else [1.0] * len(as_list(self._trainer.reward_funcs))

    def __len__(self) -> int:
        return len(self.tolist())

    def __getitem__(self, index: Any) -> Any:
        return self.tolist()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        weights = self.tolist()
        weights[index] = value.tolist() if hasattr(value, "tolist") else value
        own = len(weights) - len(self._fixed)
        if weights[own:] != self._fixed:
            raise BurnishError(
                "trainer.reward_weights must end with a 1 for each environment's reward. To weight one, "
                "scale what its get_reward returns."
            )
        self._trainer.args.reward_weights = weights[:own] or None

    def __delitem__(self, index: Any) -> None:
        weights = self.tolist()
        del weights[index]
        self[:] = weights

    def insert(self, index: int, value: float) -> None:
        self[index:index] = [value]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self.tolist() == list(other)

    def __repr__(self) -> str:
        return repr(self.tolist())


class TrainerRewards:
    """Keeps a `Scorer` in step with `trainer.reward_funcs`, which a script or a callback may replace."""

    def __init__(self, trainer: Any, mesh: Mesh, agent: Agent, sampler: Sampler) -> None:
        self._trainer, self._mesh, self._agent, self._sampler = trainer, mesh, agent, sampler
        self.scorer = Scorer(
            self._given_functions(),
            trainer.tokenizer,
            trainer.args,
            trainer.given_reward_processing_classes,
            trainer.state,
            mesh,
            agent.reward_funcs,
        )
        self.pending_metrics: dict[str, list[float]] = {}  # Each has a value for every step since the log.
        self.pending_completions: Rows = []
        self._last_taken: object = None

    def for_dataset(self, dataset: Any) -> DatasetRewards:
        environment = self._agent.environment(dataset, self.scorer, self._mesh.ranks, self._sampler)
        return DatasetRewards(self.scorer, dataset, environment)

    def function_names(self) -> list[str]:
        """The names of `trainer.reward_funcs` as it is now, which `sync` may not have applied yet."""
        return [
            str(each) if isinstance(each, str | Path) else getattr(each, "__name__", type(each).__name__)
            for each in self._given_functions()
        ]

    def sync(self, changed_options: set[str]) -> bool:
        """Gives the scorer the trainer's present functions, and returns whether it had to reload them."""
        trainer, scorer = self._trainer, self.scorer
        scorer.trainer_state = trainer.state
        if getattr(trainer, "tools", []) != self._agent.all_tools:
            raise BurnishError("trainer.tools cannot be edited: give the tools to the constructor.")
        funcs, tokenizers = self._given_functions(), trainer.given_reward_processing_classes
        has_new_options = changed_options & {"reward_label", "reward_timeout"}
        if not has_new_options and scorer.has_functions(funcs, tokenizers):
            return False
        scorer.set_functions(funcs, tokenizers, trainer.args)
        return True

    def _given_functions(self) -> list[Any]:
        """`trainer.reward_funcs` without the environments' rewards, which end it."""
        functions, fixed = as_list(self._trainer.reward_funcs), self._agent.reward_funcs
        own = len(functions) - len(fixed)
        if functions[own:] != fixed:
            raise BurnishError(
                "trainer.reward_funcs must still end with the environments' rewards: "
                f"{', '.join(each.__name__ for each in fixed)}. Put other functions before them."
            )
        return functions[:own]

    def take_new(self) -> tuple[dict[str, float], Rows]:
        """Returns the metrics that the functions logged since the last call, and any new completions."""
        columns, rows = self.scorer.last_batch, []
        # One rollout may feed several steps.
        if self._trainer.args.log_completions and columns is not self._last_taken:
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        self._last_taken = columns
        return self.scorer.take_metrics(), rows

    def end_step(self) -> None:
        metrics, completions = self.take_new()
        for name, value in metrics.items():
            self.pending_metrics.setdefault(name, []).append(value)
        self.pending_completions = completions or self.pending_completions

    def take_pending(self) -> tuple[dict[str, float], Rows]:
        """Returns the mean of each metric over the steps since the last log, and the latest completions."""
        means = {name: statistics.fmean(values) for name, values in self.pending_metrics.items()}
        completions, self.pending_metrics, self.pending_completions = self.pending_completions, {}, []
        return means, completions
