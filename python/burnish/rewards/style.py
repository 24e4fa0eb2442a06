"""Rewards for how a completion is written, whatever it says."""

from typing import Any

from burnish.data.messages import Content
from burnish.errors import BurnishError
from burnish.rewards.batch import RewardFunction, text_of


def think_format_reward(completions: list[Content], **_: Any) -> list[float]:
    """1 if the completion opens with its only `<think>` and closes it, and else 0."""
    texts = map(text_of, completions)
    return [
        float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text)
        for text in texts
    ]


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> RewardFunction:
    """`max_penalty` times the share of a completion's token n-grams that repeat an earlier one."""
    if max_penalty > 0:
        raise BurnishError(f"max_penalty must be zero or negative, but is {max_penalty}")

    def penalty(ids: list[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        distinct = len(set(ngrams))
        return max_penalty * (1 - distinct / len(ngrams)) if distinct < len(ngrams) else 0.0

    def repetition_penalty_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [penalty(ids) for ids in completion_ids]

    return repetition_penalty_reward


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> RewardFunction:
    """DAPO's length penalty: falls from 0 to -1 over the last `soft_punish_cache` tokens that are allowed."""

    def penalty(length: int) -> float:
        if length > max_completion_len:
            return -1.0
        excess = length - (max_completion_len - soft_punish_cache)
        return -excess / soft_punish_cache if excess > 0 else 0.0

    def soft_overlong_punishment_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [penalty(len(ids)) for ids in completion_ids]

    return soft_overlong_punishment_reward
