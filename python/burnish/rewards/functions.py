"""Calls a user's reward function in TRL's convention or in verl's, and checks the result."""

import asyncio
import functools
import inspect
import math
import numbers
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

from burnish.data.messages import Content
from burnish.data.rows import Row, cell, find_column
from burnish.errors import BurnishError
from burnish.rewards.timeouts import (
    REWARD_ERRORS,
    RewardTimeout,
    await_with_timeout,
    call_with_timeout,
    describe_error,
    user_traceback,
)

RewardFunction: TypeAlias = Callable[..., Any]
FLOAT32_MAX = 3.4028234e38
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class RewardBatch:
    """The completions that the reward functions score together.

    `columns` has `prompts`, `completions`, `completion_ids` and the dataset's columns, with one item for each
    completion. `rows` has each completion's index in the dataset, and `shared` has the remaining arguments.
    """

    columns: dict[str, list[Any]]
    rows: list[int]
    shared: dict[str, Any]

    def of_row(self, row: int) -> "RewardBatch":
        """Returns the batch of one row's completions, with loggers that record nothing."""
        kept = [at for at, each in enumerate(self.rows) if each == row]
        columns = {name: [values[at] for at in kept] for name, values in self.columns.items()}
        silent = dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        return RewardBatch(columns, [row] * len(kept), self.shared | silent)


def describe_rows(rows: Sequence[int]) -> str:
    numbers = [str(row + 1) for row in sorted(set(rows))]
    return f"{'row' if len(numbers) == 1 else 'rows'} {', '.join(numbers)} of the dataset"


def text_of(completion: Content) -> str:
    """Of an episode with several turns, this is the model's last message."""
    if isinstance(completion, str):
        return completion
    replies = [message for message in completion if message.get("role") != "tool"]
    return str((replies or completion)[-1]["content"])


def wrap_function(function: RewardFunction, timeout: float | None) -> "BatchFunction":
    return (VerlFunction if "solution_str" in _parameters(function) else BatchFunction)(function, timeout)


class BatchFunction:
    """A TRL reward function.

    It takes a batch by keyword, and returns a number or None for each completion.
    """

    def __init__(self, function: RewardFunction, timeout: float | None) -> None:
        self._function = function
        self._timeout = timeout
        self._parameters = _parameters(function)
        self._required = [
            name
            for name, each in self._parameters.items()
            if each.default is each.empty and not _variadic(each)
        ]
        self._required_columns = [name for name in self._required if name not in ALWAYS_GIVEN]
        while isinstance(function, functools.partial):
            function = function.func
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def check_columns(self, columns: list[str]) -> None:
        self._check_parameters([*ALWAYS_GIVEN, *columns], columns)

    def missing_columns(self, row: Row) -> list[str]:
        """Returns the columns that the function needs and in which this row is empty."""
        return [name for name in self._required_columns if cell(row, name) in (None, "")]

    def start(self, batch: RewardBatch) -> Any:
        """Calls the function. The caller must await the result if the function is async."""
        try:
            result = self._call(batch)
        except REWARD_ERRORS as error:
            raise self._failure(error, self._failing_rows(error, batch)) from error
        return self._awaited(result, batch.rows) if inspect.isawaitable(result) else result

    def finish(self, result: Any, batch: RewardBatch) -> list[float]:
        """Checks the function's result and returns its rewards, with NaN for None."""
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
            raise BurnishError(
                f"The reward function {self.name} returned {result!r:.60} for {describe_rows(batch.rows)}. "
                "It must return a list with one number for each completion."
            )
        values = list(result)
        if len(values) != len(batch.rows):
            raise BurnishError(
                f"The reward function {self.name} returned {len(values)} rewards for the {len(batch.rows)} "
                f"completions of {describe_rows(batch.rows)}. It must return one for each completion."
            )
        return [self._number(value, row) for value, row in zip(values, batch.rows, strict=True)]

    def _call(self, batch: RewardBatch) -> Any:
        columns = {name: list(values) for name, values in batch.columns.items()}
        return self._call_with(columns | batch.shared)

    def _call_with(self, arguments: dict[str, Any]) -> Any:
        def call() -> Any:
            result = self._function(**self._accepted(arguments))
            return list(result) if isinstance(result, Iterator) else result

        return call_with_timeout(self._timeout, call)

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Selects the arguments that the function takes. Column names match in any letter case."""
        named = {name: arguments[key] for name in self._parameters if (key := find_column(arguments, name))}
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        folded = {name.strip().lower(): value for name, value in arguments.items()}
        return folded | arguments | named if takes_all else named

    def _check_parameters(self, given: list[str], columns: list[str]) -> None:
        for name in self._required:
            if not find_column(given, name):
                raise BurnishError(
                    f"The reward function {self.name} needs `{name}`, which the dataset does not give. Its "
                    f"columns are: {', '.join(columns)}. A function can take: {', '.join(given)}."
                )

    def _number(self, value: Any, row: int) -> float:
        if value is None:
            return math.nan
        if hasattr(value, "tolist") and math.prod(value.shape) == 1:
            value = value.item()
        elif isinstance(value, Fraction | Decimal):
            value = float(value)
        if isinstance(value, int | float) and abs(value) <= FLOAT32_MAX:
            return float(value)
        raise BurnishError(
            f"The reward function {self.name} returned {value!r:.60} for {describe_rows([row])}. "
            "A reward must be a finite number, or None where the function does not apply."
        )

    async def _awaited(self, result: Awaitable[Any], rows: list[int]) -> Any:
        try:
            return await await_with_timeout(self._timeout, result)
        except REWARD_ERRORS as error:
            raise self._failure(error, rows) from error

    def _failing_rows(self, error: BaseException, batch: RewardBatch) -> list[int]:
        """Returns the first row that fails in the same way when scored alone, or else all the rows."""
        deadline = time.monotonic() + (self._timeout or math.inf)
        rows = dict.fromkeys(batch.rows)
        for row in rows:
            if len(rows) == 1 or time.monotonic() > deadline:
                break
            try:
                self._call(batch.of_row(row))
            except REWARD_ERRORS as again:
                if repr(again) == repr(error):
                    return [row]
        return batch.rows

    def _failure(self, error: BaseException, rows: list[int]) -> BurnishError:
        if isinstance(error, RewardTimeout):
            return timeout_error(self.name, self._timeout, rows, error)
        return BurnishError(
            f"The reward function {self.name} failed on {describe_rows(rows)}: {describe_error(error)}"
        )


class VerlFunction(BatchFunction):
    """A verl reward function. It takes one completion, and returns a number or a dict with `score`."""

    def check_columns(self, columns: list[str]) -> None:
        given = ["data_source", "solution_str", "extra_info"]
        if any(find_column(columns, name) for name in ("reward_model", "ground_truth", "answer")):
            given.append("ground_truth")
        self._check_parameters(given, columns)

    def missing_columns(self, row: Row) -> list[str]:
        return (
            ["ground_truth"] if "ground_truth" in self._required and ground_truth(row) in (None, "") else []
        )

    def start(self, batch: RewardBatch) -> Any:
        results = [self._score(batch, at) for at in range(len(batch.rows))]
        if not any(inspect.isawaitable(result) for result in results):
            return results
        return gather_or_cancel(
            [self._awaited(result, [row]) for result, row in zip(results, batch.rows, strict=True)]
        )

    def finish(self, result: Any, batch: RewardBatch) -> list[float]:
        details = [each if isinstance(each, Mapping) else {} for each in result]
        for key in dict.fromkeys(key for each in details for key in each if key != "score"):
            values = [each.get(key) for each in details]
            batch.shared["log_extra"](key, values)
            if measured := [float(value) for value in values if isinstance(value, numbers.Real)]:
                batch.shared["log_metric"](f"rewards/{self.name}/{key}", sum(measured) / len(measured))
        return super().finish(
            [each.get("score", each) if isinstance(each, Mapping) else each for each in result], batch
        )

    def _score(self, batch: RewardBatch, at: int) -> Any:
        row = {name: values[at] for name, values in batch.columns.items()}
        messages = [] if isinstance(row["completions"], str) else row["completions"]
        turns = len(messages) + 1 if len(messages) > 1 else None  # verl counts the prompt too.
        arguments = {
            "data_source": cell(row, "data_source"),
            "solution_str": text_of(row["completions"]),
            "ground_truth": ground_truth(row),
            "extra_info": {"num_turns": turns, "rollout_reward_scores": {}} | (cell(row, "extra_info") or {}),
        }
        try:
            return self._call_with(arguments)
        except REWARD_ERRORS as error:
            raise self._failure(error, [batch.rows[at]]) from error


def ground_truth(row: Mapping[str, Any]) -> Any:
    """Returns a row's correct answer, from verl's `reward_model` column or from a column of its own."""
    verl_settings = cell(row, "reward_model")
    candidates = (
        verl_settings.get("ground_truth") if isinstance(verl_settings, Mapping) else None,
        cell(row, "ground_truth"),
        cell(row, "answer"),
    )
    return next((candidate for candidate in candidates if candidate is not None), None)


def timeout_error(name: str, timeout: float | None, rows: list[int], error: RewardTimeout) -> BurnishError:
    return BurnishError(
        f"The reward function {name} exceeded reward_timeout={timeout} seconds on {describe_rows(rows)}. "
        f"Fix it, or raise the limit.{user_traceback(error)}"
    )


async def gather_or_cancel(pending: list[Awaitable[Any]]) -> list[Any]:
    """Awaits them all concurrently. If one fails, this cancels the others and raises its error."""
    tasks = [asyncio.ensure_future(each) for each in pending]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _parameters(function: RewardFunction) -> Mapping[str, inspect.Parameter]:
    # A decorator may supply arguments of its own, so what counts is the signature of the outermost function.
    outer = inspect.signature(function, follow_wrapped=False).parameters
    inner = inspect.signature(function).parameters
    return inner if all(map(_variadic, outer.values())) else outer


def _variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
