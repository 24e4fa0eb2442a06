"""Reward functions: the built-in ones, finding the user's own, and scoring completions with them."""

from burnish.rewards.builtin import (
    accuracy_reward,
    get_cosine_scaled_reward,
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    gsm8k_lenient_reward,
    gsm8k_reward,
    reasoning_accuracy_reward,
    think_format_reward,
)
from burnish.rewards.names import resolve
from burnish.rewards.scorer import DatasetRewards, Scorer

__all__ = [
    "DatasetRewards",
    "Scorer",
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "gsm8k_lenient_reward",
    "gsm8k_reward",
    "reasoning_accuracy_reward",
    "resolve",
    "think_format_reward",
]
