"""Scores batches of completions with all of a run's reward functions."""

import asyncio
import contextlib
import inspect
import math
import os
import statistics
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from burnish.data.messages import Content
from burnish.data.prompts import Prompt
from burnish.data.rows import Row
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.rewards.batch import Batch, RewardFunction, describe_rows
from burnish.rewards.faults import Overdue, call_within
from burnish.rewards.functions import adapt, overdue, together
from burnish.rewards.names import resolve

# Async functions are cancelled at their limit. One that blocks the loop is interrupted this much later.
GRACE_SECONDS = 1


class Scorer:
    """`reward_funcs` is one or a list of: a function, a sequence classifier, or a name that `resolve` knows.

    `names` has a distinct name for each. `latest` is the last scored batch as columns: `prompt`,
    `completion`, each reward under its name, `advantage`, and whatever the functions gave to `log_extra`.
    """

    def __init__(
        self,
        reward_funcs: Any,
        tokenizer: Any,
        args: Any,
        reward_processing_classes: Any = None,
        trainer_state: Any = None,
    ) -> None:
        sources = _as_list(reward_funcs)
        if not sources:
            raise BurnishError("reward_funcs is empty. Name a reward function or a reward model.")
        tokenizers = _as_list(reward_processing_classes) or [None] * len(sources)
        for option, values in {
            "reward_processing_classes": tokenizers,
            "reward_weights": args.reward_weights,
        }.items():
            if values is not None and len(values) != len(sources):
                raise BurnishError(f"{option} has {len(values)} items, but reward_funcs has {len(sources)}.")
        self._timeout = args.reward_timeout
        if self._timeout is not None and not 0 < self._timeout < math.inf:
            raise BurnishError(f"reward_timeout is {self._timeout}. Give seconds above 0, or leave it unset.")
        self._functions = [
            adapt(_load(source, its, args), self._timeout)
            for source, its in zip(sources, tokenizers, strict=True)
        ]
        self._tokenizer = tokenizer
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._noticed_unscored = False
        self.trainer_state = trainer_state
        self.names = _distinct([function.name for function in self._functions])
        self.latest: dict[str, list[Any]] = {}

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
        extras: defaultdict[str, list[Any]] = defaultdict(list)
        batch = self._batch(prompts, completions, columns, extras)
        results = self._call_all(batch)
        rewards = [each.finish(result, batch) for each, result in zip(self._functions, results, strict=True)]
        self.latest = {
            "prompt": self._tokenizer.batch_decode([each.ids for each in prompts], skip_special_tokens=True),
            "completion": self._tokenizer.batch_decode(completions, skip_special_tokens=True),
            **dict(zip(self.names, rewards, strict=True)),
            "advantage": [math.nan] * len(prompts),
        }
        for name, values in extras.items():
            self.latest.setdefault(name, (values + [None] * len(prompts))[: len(prompts)])
        by_completion = [list(values) for values in zip(*rewards, strict=True)]
        self._notice_unscored(by_completion, batch.rows)
        return by_completion

    def take_metrics(self) -> dict[str, float]:
        """The mean of each value given to `log_metric` since the last call."""
        means = {name: statistics.fmean(values) for name, values in self._metrics.items()}
        self._metrics.clear()
        return means

    def _batch(
        self,
        prompts: Sequence[Prompt],
        completions: list[list[int]],
        columns: Sequence[str],
        extras: defaultdict[str, list[Any]],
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
            "log_extra": lambda column, values: extras[column].extend(values),
            "log_metric": lambda name, value: self._metrics[name].extend([float(value)]),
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

    def _call_all(self, batch: Batch) -> list[Any]:
        results: list[Any] = []
        try:
            for function in self._functions:
                results.append(function.start(batch))
        finally:
            # Even after a failure, so that no coroutine is left never awaited.
            pending = {at: result for at, result in enumerate(results) if inspect.isawaitable(result)}
            awaited = dict(zip(pending, self._wait(pending, batch), strict=True)) if pending else {}
        return [awaited.get(at, result) for at, result in enumerate(results)]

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


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _load(source: Any, tokenizer: Any, args: Any) -> RewardFunction:
    if isinstance(source, str | os.PathLike):
        source = resolve(os.fspath(source))
    if isinstance(source, str) or (hasattr(source, "config") and hasattr(source, "state_dict")):
        from burnish.rewards.classifier import Classifier  # torch and transformers take seconds to import

        return Classifier(source, tokenizer, args)
    if not callable(source):
        raise BurnishError(f"reward_funcs has {source!r:.60}, which is not a function, a model or a name.")
    function: RewardFunction = source
    return function


def _distinct(names: list[str]) -> list[str]:
    repeats = [names[:at].count(name) for at, name in enumerate(names)]
    return [f"{name}_{count + 1}" if count else name for name, count in zip(names, repeats, strict=True)]
