"""Rewards for mathematical answers, which math-verify compares with a `solution` column."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from burnish.data.messages import Content
from burnish.errors import BurnishError
from burnish.rewards.batch import RewardFunction, text_of

LogExtra = Callable[[str, list[Any]], None]


class _Grade(NamedTuple):
    reward: float | None
    gold: str
    answer: str


def accuracy_reward(
    completions: list[Content], solution: list[str], log_extra: LogExtra | None = None, **_: Any
) -> list[float | None]:
    """1 for a right answer and 0 for a wrong one. None where the solution cannot be parsed."""
    grades = [
        _grade(text_of(completion), gold) for completion, gold in zip(completions, solution, strict=True)
    ]
    return _logged(grades, solution, log_extra)


def reasoning_accuracy_reward(
    completions: list[Content],
    solution: list[str],
    reasoning_delimiters: list[str] | None = None,
    log_extra: LogExtra | None = None,
    **_: Any,
) -> list[float | None]:
    """Like `accuracy_reward`, for what follows the reasoning. Reasoning that never ends gets 0."""
    delimiters = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters

    def grade(text: str, gold: str) -> _Grade:
        for delimiter in delimiters:
            if delimiter in text:
                return _grade(text.rpartition(delimiter)[2], gold)
        return _Grade(0.0, "[incomplete reasoning]", "[incomplete reasoning]")

    grades = [
        grade(text_of(completion), gold) for completion, gold in zip(completions, solution, strict=True)
    ]
    return _logged(grades, solution, log_extra)


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> RewardFunction:
    """Accuracy scaled by length: a right answer is best when short, and a wrong one least bad when long."""

    def scaled(correct: float, length: int) -> float:
        shortest, longest = (
            (max_value_correct, min_value_correct) if correct else (min_value_wrong, max_value_wrong)
        )
        brevity = (1 + math.cos(math.pi * min(length / max_len, 1))) / 2
        return longest + (shortest - longest) * brevity

    def cosine_scaled_reward(
        completions: list[Content], solution: list[str], completion_ids: list[list[int]], **_: Any
    ) -> list[float | None]:
        graded = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
        return [None if correct is None else scaled(correct, len(ids)) for correct, ids in graded]

    return cosine_scaled_reward


def _grade(text: str, solution: str) -> _Grade:
    try:
        from latex2sympy2_extended import NormalizationConfig
        from math_verify import LatexExtractionConfig, parse, verify
    except ImportError:
        raise BurnishError(
            "This reward needs math-verify. Install it with `pip install math-verify`."
        ) from None

    gold = parse(str(solution), parsing_timeout=10)
    if not gold:
        return _Grade(None, "[unparseable]", "[skipped]")
    boxed_first = LatexExtractionConfig(
        normalization_config=NormalizationConfig(units=True),
        boxed_match_priority=0,
        try_extract_without_anchor=False,
    )
    answer = parse(text, [boxed_first], extraction_mode="first_match", parsing_timeout=10)
    return _Grade(float(verify(gold, answer, timeout_seconds=5)), str(gold), str(answer or "[unparseable]"))


def _logged(grades: list[_Grade], solution: list[str], log_extra: LogExtra | None) -> list[float | None]:
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [grade.gold for grade in grades])
        log_extra("answer_parsed", [grade.answer for grade in grades])
    return [grade.reward for grade in grades]
