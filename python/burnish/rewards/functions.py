"""Calls a user's reward function in TRL's convention or in verl's, and checks what comes back."""

import asyncio
import functools
import inspect
import math
import numbers
import sysconfig
import traceback
from collections.abc import Awaitable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from burnish.data.rows import find_column
from burnish.errors import BurnishError
from burnish.rewards.batch import Batch, RewardFunction, describe_rows, text_of

FLOAT32_MAX = 3.4028234e38
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


def adapt(function: RewardFunction) -> "BatchFunction":
    return VerlFunction(function) if "solution_str" in _parameters(function) else BatchFunction(function)


class BatchFunction:
    """TRL's convention: one call a batch, by keyword, which returns a number or None for each completion."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self._parameters = _parameters(function)
        while isinstance(function, functools.partial):
            function = function.func
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def check_columns(self, columns: list[str]) -> None:
        self._check_parameters([*ALWAYS_GIVEN, *columns], columns)

    def start(self, batch: Batch) -> Any:
        """What the function returns, which has to be awaited if it is async."""
        try:
            result = self._call(batch)
        except Exception as error:
            raise self._failure(error, self._rows_that_raise(error, batch)) from error
        return self._awaited(result, batch.rows) if inspect.isawaitable(result) else result

    def finish(self, result: Any, batch: Batch) -> list[float]:
        """The rewards in a result, with NaN for None."""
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

    def _call(self, batch: Batch) -> Any:
        columns = {name: list(values) for name, values in batch.columns.items()}
        result = self._function(**self._accepted(columns | batch.shared))
        return list(result) if inspect.isgenerator(result) else result

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the function takes. A parameter finds its column in any letter case."""
        named = {name: arguments[key] for name in self._parameters if (key := find_column(arguments, name))}
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        return arguments | named if takes_all else named

    def _check_parameters(self, given: list[str], columns: list[str]) -> None:
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not variadic and not find_column(given, name):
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
            return await result
        except Exception as error:
            raise self._failure(error, rows) from error

    def _rows_that_raise(self, error: Exception, batch: Batch) -> list[int]:
        """The first row that raises the same error when it is scored alone, or else all of the batch."""
        for row in dict.fromkeys(batch.rows):
            try:
                self._call(batch.of_row(row))
            except Exception as again:
                if repr(again) == repr(error):
                    return [row]
        return batch.rows

    def _failure(self, error: Exception, rows: list[int]) -> BurnishError:
        return BurnishError(
            f"The reward function {self.name} failed on {describe_rows(rows)}: {describe(error)}"
        )


class VerlFunction(BatchFunction):
    """verl's convention: one call a completion, which returns a number, or a dict of `score` and extras."""

    def check_columns(self, columns: list[str]) -> None:
        given = ["data_source", "solution_str", "extra_info"]
        if any(find_column(columns, name) for name in ("reward_model", "ground_truth", "answer")):
            given.append("ground_truth")
        self._check_parameters(given, columns)

    def start(self, batch: Batch) -> Any:
        results = [self._score(batch, at) for at in range(len(batch.rows))]
        if not any(inspect.isawaitable(result) for result in results):
            return results
        return together(
            [self._awaited(result, [row]) for result, row in zip(results, batch.rows, strict=True)]
        )

    def finish(self, result: Any, batch: Batch) -> list[float]:
        details = [each if isinstance(each, Mapping) else {} for each in result]
        for key in dict.fromkeys(key for each in details for key in each if key != "score"):
            values = [each.get(key) for each in details]
            batch.shared["log_extra"](key, values)
            if measured := [float(value) for value in values if isinstance(value, numbers.Real)]:
                batch.shared["log_metric"](f"rewards/{self.name}/{key}", sum(measured) / len(measured))
        return super().finish(
            [each.get("score", each) if isinstance(each, Mapping) else each for each in result], batch
        )

    def _score(self, batch: Batch, at: int) -> Any:
        row = {name.lower(): values[at] for name, values in batch.columns.items()}
        arguments = {
            "data_source": row.get("data_source"),
            "solution_str": text_of(row["completions"]),
            "ground_truth": ground_truth(row),
            "extra_info": {"num_turns": None, "rollout_reward_scores": {}} | (row.get("extra_info") or {}),
        }
        try:
            return self._function(**self._accepted(arguments))
        except Exception as error:
            raise self._failure(error, [batch.rows[at]]) from error


def ground_truth(row: Mapping[str, Any]) -> Any:
    """A row's right answer, where verl's files keep it or in a column of its own."""
    candidates = (
        (row.get("reward_model") or {}).get("ground_truth"),
        row.get("ground_truth"),
        row.get("answer"),
    )
    return next((candidate for candidate in candidates if candidate is not None), None)


async def together(pending: list[Awaitable[Any]]) -> list[Any]:
    """Awaits them all at once. If one fails, the others still end before its error is raised."""
    results = await asyncio.gather(*pending, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def describe(error: BaseException) -> str:
    """An error, and the last line of the user's own code that it passed through."""
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1]), "<frozen")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries)
    ]
    text = f"{type(error).__name__}: {error}"
    if not frames:
        return text
    return (
        f"{text} ({frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}: {frames[-1].line})"
    )


def _parameters(function: RewardFunction) -> Mapping[str, inspect.Parameter]:
    # A decorator may supply arguments of its own, so what counts is the signature of the outermost function.
    outer = inspect.signature(function, follow_wrapped=False).parameters
    inner = inspect.signature(function).parameters
    forwards_everything = all(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in outer.values())
    return inner if forwards_everything else outer
