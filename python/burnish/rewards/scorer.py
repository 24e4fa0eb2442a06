"""Scores batches of completions with all of a run's reward functions, dividing the work among the ranks."""

import asyncio
import contextlib
import dataclasses
import inspect
import itertools
import math
import os
import statistics
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self

from burnish.data.messages import Content
from burnish.data.prompts import Prompt, PromptDataset
from burnish.data.rows import Row
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.ranks import Launch
from burnish.rewards.functions import (
    RewardBatch,
    RewardFunction,
    describe_rows,
    gather_or_cancel,
    timeout_error,
    wrap_function,
)
from burnish.rewards.names import resolve
from burnish.rewards.timeouts import RewardTimeout, call_with_timeout

# Async functions are cancelled at their timeout. One that blocks the event loop is interrupted this much
# later.
GRACE_SECONDS = 1


@dataclass
class RewardResults:
    """The rewards of some completions, by the function's index, and what the functions logged."""

    count: int
    rewards: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def joined(cls, shares: Sequence[Self]) -> Self:
        """Concatenates the ranks' results. Each metric becomes their mean, weighted by their sizes."""
        whole = cls(sum(share.count for share in shares))
        for share in shares:
            for place, rewards in share.rewards.items():
                whole.rewards.setdefault(place, []).extend(rewards)
        for name in dict.fromkeys(name for share in shares for name in share.extras):
            whole.extras[name] = [value for share in shares for value in share.column(name)]
        for name in dict.fromkeys(name for share in shares for name in share.metrics):
            logging = [share for share in shares if name in share.metrics]
            means = [statistics.fmean(share.metrics[name]) for share in logging]
            whole.metrics[name] = [statistics.fmean(means, [share.count for share in logging])]
        return whole

    def column(self, name: str) -> list[Any]:
        return (self.extras.get(name, []) + [None] * self.count)[: self.count]


@dataclass
class Transcripts:
    """What an environment knows of a rollout's episodes, beyond their tokens."""

    prompts: list[Prompt]
    contents: list[Content] | None  # These are the completions as the functions get them.
    is_sampled: list[list[bool]]
    own: slice  # This rank ran these episodes, so it scores them.
    columns: dict[str, list[Any]] = field(default_factory=dict)  # These have items only for its own.
    scored: RewardResults | None = None  # This is what `score_group` has made of its own.
    metrics: dict[str, float] = field(default_factory=dict)


class Environment(Protocol):
    def transcripts(self) -> Transcripts | None: ...


def local_slice(rows: Sequence[int], launch: Launch) -> slice:
    """Returns this rank's part of a batch. A row's completions stay together, as a function may rank them."""
    ends = [0, *itertools.accumulate(len(list(group)) for _, group in itertools.groupby(rows))]
    groups = len(ends) - 1
    return slice(*(ends[-(-groups * rank // launch.size)] for rank in (launch.rank, launch.rank + 1)))


if TYPE_CHECKING:
    from burnish.mesh import Mesh


class Scorer:
    """Runs `reward_funcs`: one or a list of functions, sequence classifiers or names that `resolve` knows.

    `names` has a distinct name for each. `last_batch` has the last scored batch as columns: `prompt`,
    `completion`, each reward under its name, `advantage`, and whatever the functions gave to `log_extra`.

    On a `mesh`, every rank scores a part of each batch, and all ranks get the whole result.
    """

    def __init__(
        self,
        reward_funcs: Any,
        tokenizer: Any,
        args: Any,
        reward_processing_classes: Any = None,
        trainer_state: Any = None,
        mesh: "Mesh | None" = None,
        environment_funcs: Sequence[RewardFunction] = (),
    ) -> None:
        """`environment_funcs` follow the user's, with a weight of 1."""
        self._mesh, self._environment_funcs = mesh, environment_funcs
        self._ranks = mesh.ranks if mesh and mesh.ranks.launch.size > 1 else None
        self._tokenizer = tokenizer
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._warned_unscored = False
        self.trainer_state = trainer_state
        self.last_batch: dict[str, list[Any]] = {}
        self.set_functions(reward_funcs, reward_processing_classes, args)

    def has_functions(self, reward_funcs: Any, reward_processing_classes: Any) -> bool:
        """Whether these are the functions and tokenizers that it was last given."""
        return self._given == (as_list(reward_funcs), as_list(reward_processing_classes))

    def set_functions(self, reward_funcs: Any, reward_processing_classes: Any, args: Any) -> None:
        sources = as_list(reward_funcs)
        if not sources and not self._environment_funcs and args.kind != "distillation":
            raise BurnishError("reward_funcs is empty. Name a reward function or a reward model.")
        tokenizers = as_list(reward_processing_classes) or [None] * len(sources)
        for option, values in {
            "reward_processing_classes": tokenizers,
            "reward_weights": args.reward_weights,
        }.items():
            if values is not None and len(values) != len(sources):
                raise BurnishError(
                    f"{option} has {len(values)} items, but reward_funcs has {len(sources)}. They must match."
                )
        self._timeout = args.reward_timeout
        if self._timeout is not None and not 0 < self._timeout < math.inf:
            raise BurnishError(f"reward_timeout is {self._timeout}. Give seconds above 0, or leave it unset.")
        loaded = [
            _load(source, tokenizer, args, self._mesh)
            for source, tokenizer in zip(sources, tokenizers, strict=True)
        ]
        loaded += self._environment_funcs
        self._models = [at for at, function in enumerate(loaded) if hasattr(function, "is_sharded")]
        self._functions = [wrap_function(function, self._timeout) for function in loaded]
        self._sharded = [at for at, function in enumerate(loaded) if getattr(function, "is_sharded", False)]
        self.model_bytes = sum(getattr(function, "device_bytes", 0) for function in loaded)
        self.tokenizers = [getattr(function, "_tokenizer", None) for function in loaded]
        self.names = _distinct([function.name for function in self._functions])
        self._given = sources, as_list(reward_processing_classes)

    def weights(self, reward_weights: Sequence[float] | None) -> list[float]:
        return [*(reward_weights or ()), *[1.0] * (len(self.names) - len(reward_weights or ()))]

    def check_columns(self, columns: list[str]) -> None:
        """Raises if a function needs a column that is not among these."""
        for function in self._functions:
            function.check_columns(columns)

    def missing_columns(self, row: Row) -> list[str]:
        """Returns the columns that any function needs and in which this row is empty."""
        return [name for function in self._functions for name in function.missing_columns(row)]

    def score(
        self,
        prompts: Sequence[Prompt],
        completions: list[list[int]],
        columns: Sequence[str],
        transcripts: Transcripts | None = None,
    ) -> list[list[float]]:
        """Returns the rewards as [completions, functions], with NaN where a function returned None."""
        prompts = transcripts.prompts if transcripts else prompts
        rows = [prompt.index for prompt in prompts]

        def score_part(indices: Sequence[int], part: slice) -> RewardResults:
            given = (
                {"completions": transcripts.contents[part]} if transcripts and transcripts.contents else {}
            )
            if transcripts and part == transcripts.own:
                given |= transcripts.columns
            return self._score(indices, prompts[part], completions[part], columns, given)

        scored = self._score_across_ranks(score_part, rows, transcripts)
        rewards = [scored.rewards.get(str(at), []) for at in range(len(self._functions))]
        for name, values in scored.metrics.items():
            self._metrics[name] += values
        self.last_batch = {
            "prompt": self._tokenizer.batch_decode([each.ids for each in prompts], skip_special_tokens=True),
            "completion": self._tokenizer.batch_decode(completions, skip_special_tokens=True),
            **dict(zip(self.names, rewards, strict=True)),
            "advantage": [math.nan] * len(prompts),
        }
        for name in scored.extras:
            self.last_batch.setdefault(name, scored.column(name))
        if transcripts:
            self._log_transcripts(transcripts, completions)
        by_completion = [[values[at] for values in rewards] for at in range(len(prompts))]
        self._warn_unscored(by_completion, rows)
        return by_completion

    async def score_group(
        self,
        prompts: Sequence[Prompt],
        completions: list[list[int]],
        columns: Sequence[str],
        given: dict[str, list[Any]],
        on_main_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> RewardResults:
        """Runs all functions but the reward models on one group, while the others are being generated."""
        scored = RewardResults(len(prompts))
        batch = self._batch(prompts, completions, columns, given, scored)

        async def call(at: int) -> None:
            function = self._functions[at]
            result = await on_main_thread(lambda: function.start(batch))
            scored.rewards[str(at)] = function.finish(
                await result if inspect.isawaitable(result) else result, batch
            )

        await gather_or_cancel([call(at) for at in range(len(self._functions)) if at not in self._models])
        return scored

    def take_metrics(self) -> dict[str, float]:
        """Returns the mean of each value given to `log_metric` since the last call."""
        means = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        self._metrics.clear()
        return means

    def _log_transcripts(self, transcripts: Transcripts, completions: list[list[int]]) -> None:
        for name, value in transcripts.metrics.items():
            self._metrics[name].append(value)

        def segments(ids: list[int], mask: list[bool]) -> Iterator[dict[str, Any]]:
            for is_sampled, pairs in itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
                text = self._tokenizer.decode([token for token, _ in pairs], skip_special_tokens=True)
                yield {"text": text, "sampled": is_sampled}

        self.last_batch["segments"] = list(map(list, map(segments, completions, transcripts.is_sampled)))

    def _score_across_ranks(
        self,
        score: Callable[[Sequence[int], slice], RewardResults],
        rows: list[int],
        transcripts: Transcripts | None,
    ) -> RewardResults:
        ranks, operation = self._ranks, "computing rewards"
        done = transcripts and transcripts.scored
        indices = self._models if done else range(len(self._functions))

        def score_share(indices: Sequence[int], share: slice) -> RewardResults:
            scored = score(indices, share)
            return dataclasses.replace(done, rewards=done.rewards | scored.rewards) if done else scored

        if ranks is None:
            return score_share(indices, slice(0, len(rows)))
        by_models = ranks.run_on_all(operation, lambda: score(self._sharded, slice(None)))
        share = transcripts.own if transcripts else local_slice(rows, ranks.launch)
        own = ranks.run_on_all(
            operation, lambda: score_share([at for at in indices if at not in self._sharded], share)
        )
        scored = RewardResults.joined(
            [RewardResults(**each) for each in ranks.all_gather(vars(own), operation)]
        )
        scored.rewards |= by_models.rewards
        return scored

    def _score(
        self,
        indices: Sequence[int],
        prompts: Sequence[Prompt],
        completions: list[list[int]],
        columns: Sequence[str],
        given: dict[str, list[Any]],
    ) -> RewardResults:
        scored = RewardResults(len(prompts))
        if indices and prompts:
            batch = self._batch(prompts, completions, columns, given, scored)
            for at, result in self._call_all(indices, batch).items():
                scored.rewards[str(at)] = self._functions[at].finish(result, batch)
        return scored

    def _batch(
        self,
        prompts: Sequence[Prompt],
        completions: list[list[int]],
        columns: Sequence[str],
        given: dict[str, list[Any]],
        scored: RewardResults,
    ) -> RewardBatch:
        """`given` has an environment's columns, which replace any others."""
        names = [name for name in columns if name.strip().lower() not in ("prompt", "completion")]
        lists: dict[str, list[Any]] = {
            **{name: [prompt.row.get(name) for prompt in prompts] for name in names},
            "prompts": [prompt.content for prompt in prompts],
            "completions": given.get("completions") or list(map(self._decode, prompts, completions)),
            "completion_ids": completions,
            **given,
        }
        shared = {
            "trainer_state": self.trainer_state,
            "log_extra": lambda column, values: scored.extras.setdefault(column, []).extend(values),
            "log_metric": lambda name, value: scored.metrics.setdefault(name, []).append(float(value)),
        }
        return RewardBatch(lists, [prompt.index for prompt in prompts], shared)

    def _decode(self, prompt: Prompt, ids: list[int]) -> Content:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(prompt.content, str):
            return text
        if getattr(self._tokenizer, "response_template", None) is not None:
            # The tokenizer can separate reasoning and tool calls from the reply, if they are well formed.
            with contextlib.suppress(ValueError, TypeError):
                message = dict(self._tokenizer.parse_response(ids, prefix=prompt.ids))
                return [
                    message
                    | {"content": (message.get("content") or "").removesuffix(self._tokenizer.eos_token)}
                ]
        return [{"role": "assistant", "content": text}]

    def _call_all(self, indices: Sequence[int], batch: RewardBatch) -> dict[int, Any]:
        results: dict[int, Any] = {}
        try:
            for at in indices:
                results[at] = self._functions[at].start(batch)
        finally:
            # This runs even after a failure, so that every coroutine is awaited.
            pending = {at: result for at, result in results.items() if inspect.isawaitable(result)}
            awaited = dict(zip(pending, self._wait(pending, batch), strict=True)) if pending else {}
        return results | awaited

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop per run, since clients and semaphores stay bound to the loop that first used them."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _wait(self, pending: dict[int, Awaitable[Any]], batch: RewardBatch) -> list[Any]:
        task = self._loop.create_task(gather_or_cancel(list(pending.values())))
        if _inside_event_loop():
            # A notebook's own loop is running on this thread, and loops do not nest.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._loop.run_until_complete, task).result()
        try:
            call_with_timeout(
                self._timeout and self._timeout + GRACE_SECONDS, lambda: self._loop.run_until_complete(task)
            )
        except RewardTimeout as error:
            if not task.done():
                raise timeout_error(
                    " or ".join(self.names[at] for at in pending), self._timeout, batch.rows, error
                ) from None
        return task.result()

    def _warn_unscored(self, rewards: list[list[float]], rows: list[int]) -> None:
        unscored = [row for row, values in zip(rows, rewards, strict=True) if all(map(math.isnan, values))]
        if unscored and self._functions and not self._warned_unscored:
            self._warned_unscored = True
            notice(f"Every reward function returned None for a completion of {describe_rows(unscored[:1])}.")


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class DatasetRewards:
    """The engine's `RewardFunctions` for one dataset, whose rows supply the functions' columns."""

    scorer: Scorer
    dataset: PromptDataset
    environment: Environment | None = None

    def rewards(self, rows: list[int], completions: list[list[int]]) -> list[list[float]]:
        """`rows` names the row of each completion, or of each equal group of them."""
        group = len(completions) // len(rows)
        prompts = [self.dataset.fetched(row) for row in rows for _ in range(group)]
        transcripts = self.environment.transcripts() if self.environment else None
        return self.scorer.score(prompts, completions, self.dataset.columns, transcripts)

    def log_advantages(self, advantages: list[float]) -> None:
        self.scorer.last_batch["advantage"] = list(advantages)


def _load(source: Any, tokenizer: Any, args: Any, mesh: "Mesh | None") -> RewardFunction:
    if isinstance(source, str | os.PathLike):
        source = resolve(os.fspath(source))
    if isinstance(source, str) or (hasattr(source, "config") and hasattr(source, "state_dict")):
        from burnish.rewards.classifier import RewardModel  # This import is slow.

        return RewardModel(source, tokenizer, args, mesh)
    if not callable(source):
        raise BurnishError(f"reward_funcs has {source!r:.60}, which is not a function, a model or a name.")
    function: RewardFunction = source
    return function


def _distinct(names: list[str]) -> list[str]:
    repeats = [names[:at].count(name) for at, name in enumerate(names)]
    return [f"{name}_{count + 1}" if count else name for name, count in zip(names, repeats, strict=True)]
