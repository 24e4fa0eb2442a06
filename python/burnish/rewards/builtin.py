"""The built-in reward functions, for GSM8K, for mathematical answers, and for format and length."""

import functools
import math
import re
import threading
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from burnish.data.messages import Content
from burnish.errors import BurnishError
from burnish.rewards.functions import RewardFunction, ground_truth, text_of

# verl looks for the answer only in this many final characters.
TAIL_CHARACTERS = 300
MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
ANY_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
LogExtra = Callable[[str, list[Any]], None]


def gsm8k_reward(completions: list[Content], **columns: Any) -> list[float]:
    """Gives 1 if the last number after `#### ` is written as the answer is, ignoring commas, and else 0."""
    found = (MARKED_NUMBER.findall(text_of(completion)[-TAIL_CHARACTERS:]) for completion in completions)
    return [
        float(bool(numbers) and numbers[-1].replace(",", "") == answer)
        for numbers, answer in zip(found, _answers(columns, len(completions)), strict=True)
    ]


def gsm8k_lenient_reward(completions: list[Content], **columns: Any) -> list[float]:
    """Gives 1 if the last number anywhere in the completion equals the answer, and else 0."""
    found = (ANY_NUMBER.findall(text_of(completion)) for completion in completions)
    return [
        float(bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(answer))
        for numbers, answer in zip(found, _answers(columns, len(completions)), strict=True)
    ]


def _answers(columns: dict[str, Any], count: int) -> list[str]:
    lists = {name: values for name, values in columns.items() if isinstance(values, list)}
    return [
        _final_number(ground_truth({name: values[at] for name, values in lists.items()}))
        for at in range(count)
    ]


def _final_number(answer: Any) -> str:
    number = str(answer).rpartition("####")[2].strip().replace(",", "")
    if not ANY_NUMBER.fullmatch(number):
        raise ValueError(
            "the `answer` column (or verl's `reward_model`) must hold a number, or end in `#### ` and one, "
            f"but has {answer!r:.60}"
        )
    return number


class _Grade(NamedTuple):
    reward: float | None
    gold: str
    answer: str


def accuracy_reward(
    completions: list[Content], solution: list[str], log_extra: LogExtra | None = None, **_: Any
) -> list[float | None]:
    """Gives 1 for a right answer, 0 for a wrong one, and None if the solution cannot be parsed."""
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
    """Scales accuracy by length: short right answers score highest, and long wrong ones lose least."""
    ends = (min_value_wrong, max_value_wrong), (max_value_correct, min_value_correct)
    return _configured(cosine_scaled_reward, max_len, ends)


def cosine_scaled_reward(
    max_len: int,
    ends: tuple[tuple[float, float], ...],
    /,
    completions: list[Content],
    solution: list[str],
    completion_ids: list[list[int]],
    **_: Any,
) -> list[float | None]:
    """`ends` has the rewards of the shortest and the longest answer, first if wrong and then if right."""

    def scaled(correct: float, length: int) -> float:
        shortest, longest = ends[bool(correct)]
        brevity = (1 + math.cos(math.pi * min(length / max_len, 1))) / 2
        return longest + (shortest - longest) * brevity

    graded = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
    return [None if correct is None else scaled(correct, len(ids)) for correct, ids in graded]


def _configured(function: RewardFunction, *settings: Any) -> RewardFunction:
    """Unlike a closure, the result can be pickled for another process."""
    configured = functools.partial(function, *settings)
    vars(configured)["__name__"] = function.__name__
    return configured


def _grade(text: str, solution: str) -> _Grade:
    try:
        from latex2sympy2_extended import NormalizationConfig
        from math_verify import LatexExtractionConfig, parse, verify
    except ImportError:
        raise BurnishError(
            "This reward needs math-verify. Install it with `pip install math-verify`."
        ) from None

    # math-verify's timeouts use signals, which only the main thread can handle.
    is_main = threading.current_thread() is threading.main_thread()
    to_parse, to_verify = (10, 5) if is_main else (None, None)
    gold = parse(str(solution), parsing_timeout=to_parse)
    if not gold:
        return _Grade(None, "[unparseable]", "[skipped]")
    boxed_first = LatexExtractionConfig(
        normalization_config=NormalizationConfig(units=True),
        boxed_match_priority=0,
        try_extract_without_anchor=False,
    )
    answer = parse(text, [boxed_first], extraction_mode="first_match", parsing_timeout=to_parse)
    return _Grade(
        float(verify(gold, answer, timeout_seconds=to_verify)), str(gold), str(answer or "[unparseable]")
    )


def _logged(grades: list[_Grade], solution: list[str], log_extra: LogExtra | None) -> list[float | None]:
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [grade.gold for grade in grades])
        log_extra("answer_parsed", [grade.answer for grade in grades])
    return [grade.reward for grade in grades]


def think_format_reward(completions: list[Content], **_: Any) -> list[float]:
    """Gives 1 if the completion starts with its only `<think>` and closes it, and else 0."""
    texts = map(text_of, completions)
    return [
        float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text)
        for text in texts
    ]


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> RewardFunction:
    """Gives `max_penalty` times the fraction of a completion's token n-grams that repeat an earlier one."""
    if max_penalty > 0:
        raise BurnishError(f"max_penalty must be zero or negative, but is {max_penalty}")
    return _configured(repetition_penalty_reward, ngram_size, max_penalty)


def repetition_penalty_reward(
    ngram_size: int, max_penalty: float, /, completion_ids: list[list[int]], **_: Any
) -> list[float]:
    def penalty(ids: list[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        distinct = len(set(ngrams))
        return max_penalty * (1 - distinct / len(ngrams)) if distinct < len(ngrams) else 0.0

    return [penalty(ids) for ids in completion_ids]


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> RewardFunction:
    """DAPO's length penalty, which falls from 0 to -1 over the last `soft_punish_cache` allowed tokens."""
    return _configured(soft_overlong_punishment_reward, max_completion_len, soft_punish_cache)


def soft_overlong_punishment_reward(
    max_completion_len: int, soft_punish_cache: int, /, completion_ids: list[list[int]], **_: Any
) -> list[float]:
    def penalty(length: int) -> float:
        if length > max_completion_len:
            return -1.0
        excess = length - (max_completion_len - soft_punish_cache)
        return -excess / soft_punish_cache if excess > 0 else 0.0

    return [penalty(len(ids)) for ids in completion_ids]
