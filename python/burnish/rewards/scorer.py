"""Scores batches of completions with all of a run's reward functions."""

import asyncio
import contextlib
import inspect
import math
import os
import statistics
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

from burnish.data.messages import Content
from burnish.data.prompts import Prompt
from burnish.data.rows import Row
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.rewards.batch import Batch, RewardFunction, describe_rows
from burnish.rewards.faults import Overdue, call_within
from burnish.rewards.functions import adapt, overdue, together
from burnish.rewards.names import resolve
from burnish.rewards.sharing import Scored, own_share

if TYPE_CHECKING:
    from burnish.ranks.mesh import Mesh

# Async functions are cancelled at their limit. One that blocks the loop is interrupted this much later.
GRACE_SECONDS = 1


class Scorer:
    """`reward_funcs` is one or a list of: a function, a sequence classifier, or a name that `resolve` knows.

    `names` has a distinct name for each. `latest` is the last scored batch as columns: `prompt`,
    `completion`, each reward under its name, `advantage`, and whatever the functions gave to `log_extra`.

    On a `mesh`, every rank scores a share of each batch, and all get the whole result.
    """

    def __init__(
        self,
        reward_funcs: Any,
        tokenizer: Any,
        args: Any,
        reward_processing_classes: Any = None,
        trainer_state: Any = None,
        mesh: "Mesh | None" = None,
    ) -> None:
        self._mesh = mesh
        self._ranks = mesh.ranks if mesh and mesh.ranks.launch.size > 1 else None
        self._tokenizer = tokenizer
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._noticed_unscored = False
        self.trainer_state = trainer_state
        self.latest: dict[str, list[Any]] = {}
        self.set_functions(reward_funcs, reward_processing_classes, args)

    def has_functions(self, reward_funcs: Any, reward_processing_classes: Any) -> bool:
        """Whether these are the ones that it was last given."""
        return self._given == (as_list(reward_funcs), as_list(reward_processing_classes))

    def set_functions(self, reward_funcs: Any, reward_processing_classes: Any, args: Any) -> None:
        sources = as_list(reward_funcs)
        if not sources:
            raise BurnishError("reward_funcs is empty. Name a reward function or a reward model.")
        tokenizers = as_list(reward_processing_classes) or [None] * len(sources)
        for option, values in {
            "reward_processing_classes": tokenizers,
            "reward_weights": args.reward_weights,
        }.items():
            if values is not None and len(values) != len(sources):
                raise BurnishError(f"{option} has {len(values)} items, but reward_funcs has {len(sources)}.")
        self._timeout = args.reward_timeout
        if self._timeout is not None and not 0 < self._timeout < math.inf:
            raise BurnishError(f"reward_timeout is {self._timeout}. Give seconds above 0, or leave it unset.")
        loaded = [
            _load(source, its, args, self._mesh) for source, its in zip(sources, tokenizers, strict=True)
        ]
        self._functions = [adapt(function, self._timeout) for function in loaded]
        self._spread = [at for at, function in enumerate(loaded) if getattr(function, "is_spread", False)]
        self.model_bytes = sum(getattr(function, "device_bytes", 0) for function in loaded)
        self.names = _distinct([function.name for function in self._functions])
        self._given = sources, as_list(reward_processing_classes)

    def check_columns(self, columns: list[str]) -> None:
        """Raises if a function needs a column that is not among these."""
        for function in self._functions:
            function.check_columns(columns)

    def gaps(self, row: Row) -> list[str]:
        """The columns that a function needs and in which this row is empty."""
        return [name for function in self._functions for name in function.gaps(row)]

    def score(
        self, prompts: Sequence[Prompt], completions: list[list[int]], columns: Sequence[str]
    ) -> list[list[float]]:
        """[completions, functions], with NaN where a function returned None."""
        rows = [prompt.index for prompt in prompts]

        def score_part(places: Sequence[int], part: slice) -> Scored:
            return self._score(places, prompts[part], completions[part], columns)

        scored = self._score_shared(score_part, rows)
        rewards = [scored.rewards.get(str(at), []) for at in range(len(self._functions))]
        for name, values in scored.metrics.items():
            self._metrics[name] += values
        self.latest = {
            "prompt": self._tokenizer.batch_decode([each.ids for each in prompts], skip_special_tokens=True),
            "completion": self._tokenizer.batch_decode(completions, skip_special_tokens=True),
            **dict(zip(self.names, rewards, strict=True)),
            "advantage": [math.nan] * len(prompts),
        }
        for name in scored.extras:
            self.latest.setdefault(name, scored.column(name))
        by_completion = [list(values) for values in zip(*rewards, strict=True)]
        self._notice_unscored(by_completion, rows)
        return by_completion

    def take_metrics(self) -> dict[str, float]:
        """The mean of each value given to `log_metric` since the last call."""
        means = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        self._metrics.clear()
        return means

    def _score_shared(self, score: Callable[[Sequence[int], slice], Scored], rows: list[int]) -> Scored:
        places, ranks, operation = range(len(self._functions)), self._ranks, "computing rewards"
        if ranks is None:
            return score(places, slice(None))
        by_models = ranks.together(operation, lambda: score(self._spread, slice(None)))
        others, share = [at for at in places if at not in self._spread], own_share(rows, ranks.launch)
        own = ranks.together(operation, lambda: score(others, share))
        scored = Scored.joined([Scored(**each) for each in ranks.gather(vars(own), operation)])
        scored.rewards |= by_models.rewards
        return scored

    def _score(
        self,
        places: Sequence[int],
        prompts: Sequence[Prompt],
        completions: list[list[int]],
        columns: Sequence[str],
    ) -> Scored:
        scored = Scored(len(prompts))
        if places and prompts:
            batch = self._batch(prompts, completions, columns, scored)
            for at, result in self._call_all(places, batch).items():
                scored.rewards[str(at)] = self._functions[at].finish(result, batch)
        return scored

    def _batch(
        self,
        prompts: Sequence[Prompt],
        completions: list[list[int]],
        columns: Sequence[str],
        scored: Scored,
    ) -> Batch:
        given = [name for name in columns if name.strip().lower() not in ("prompt", "completion")]
        lists: dict[str, list[Any]] = {
            **{name: [prompt.row.get(name) for prompt in prompts] for name in given},
            "prompts": [prompt.content for prompt in prompts],
            "completions": [self._decode(*pair) for pair in zip(prompts, completions, strict=True)],
            "completion_ids": completions,
        }
        shared = {
            "trainer_state": self.trainer_state,
            "log_extra": lambda column, values: scored.extras.setdefault(column, []).extend(values),
            "log_metric": lambda name, value: scored.metrics.setdefault(name, []).append(float(value)),
        }
        return Batch(lists, [prompt.index for prompt in prompts], shared)

    def _decode(self, prompt: Prompt, ids: list[int]) -> Content:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(prompt.content, str):
            return text
        if getattr(self._tokenizer, "response_template", None) is not None:
            # The tokenizer can tell reasoning and tool calls from the reply, if they are well formed.
            with contextlib.suppress(ValueError, TypeError):
                message = dict(self._tokenizer.parse_response(ids, prefix=prompt.ids))
                return [
                    message
                    | {"content": (message.get("content") or "").removesuffix(self._tokenizer.eos_token)}
                ]
        return [{"role": "assistant", "content": text}]

    def _call_all(self, places: Sequence[int], batch: Batch) -> dict[int, Any]:
        results: dict[int, Any] = {}
        try:
            for at in places:
                results[at] = self._functions[at].start(batch)
        finally:
            # Even after a failure, so that no coroutine is left never awaited.
            pending = {at: result for at, result in results.items() if inspect.isawaitable(result)}
            awaited = dict(zip(pending, self._wait(pending, batch), strict=True)) if pending else {}
        return results | awaited

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since clients and semaphores stay bound to the loop that first used them."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _wait(self, pending: dict[int, Awaitable[Any]], batch: Batch) -> list[Any]:
        task = self._loop.create_task(together(list(pending.values())))
        if _inside_event_loop():
            # A notebook's own loop is running on this thread, and loops do not nest.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._loop.run_until_complete, task).result()
        try:
            call_within(
                self._timeout and self._timeout + GRACE_SECONDS, lambda: self._loop.run_until_complete(task)
            )
        except Overdue as error:
            if not task.done():
                raise overdue(
                    " or ".join(self.names[at] for at in pending), self._timeout, batch.rows, error
                ) from None
        return task.result()

    def _notice_unscored(self, rewards: list[list[float]], rows: list[int]) -> None:
        unscored = [row for row, values in zip(rows, rewards, strict=True) if all(map(math.isnan, values))]
        if unscored and not self._noticed_unscored:
            self._noticed_unscored = True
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


def _load(source: Any, tokenizer: Any, args: Any, mesh: "Mesh | None") -> RewardFunction:
    if isinstance(source, str | os.PathLike):
        source = resolve(os.fspath(source))
    if isinstance(source, str) or (hasattr(source, "config") and hasattr(source, "state_dict")):
        from burnish.rewards.classifier import Classifier  # torch and transformers take seconds to import

        return Classifier(source, tokenizer, args, mesh)
    if not callable(source):
        raise BurnishError(f"reward_funcs has {source!r:.60}, which is not a function, a model or a name.")
    function: RewardFunction = source
    return function


def _distinct(names: list[str]) -> list[str]:
    repeats = [names[:at].count(name) for at, name in enumerate(names)]
    return [f"{name}_{count + 1}" if count else name for name, count in zip(names, repeats, strict=True)]
