"""Scores answers to GSM8K's word problems against an `answer` column, or the ground truth in verl's files."""

import re
from decimal import Decimal
from typing import Any

from burnish.data.messages import Content
from burnish.rewards.batch import text_of
from burnish.rewards.functions import ground_truth

# verl looks no further back than this for the answer.
TAIL_CHARACTERS = 300
MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")
ANY_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")


def gsm8k_reward(completions: list[Content], **columns: Any) -> list[float]:
    """1 if the last number after `#### ` is spelled as the answer is, commas aside, and else 0."""
    found = (MARKED_NUMBER.findall(text_of(completion)[-TAIL_CHARACTERS:]) for completion in completions)
    return [
        float(bool(numbers) and numbers[-1].replace(",", "") == answer)
        for numbers, answer in zip(found, _answers(columns, len(completions)), strict=True)
    ]


def gsm8k_lenient_reward(completions: list[Content], **columns: Any) -> list[float]:
    """1 if the last number anywhere has the answer's value, and else 0."""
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
