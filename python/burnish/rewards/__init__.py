"""Reward functions: the built-in ones, finding the user's own, and scoring completions with them."""

from burnish.rewards.gsm8k import gsm8k_lenient_reward, gsm8k_reward
from burnish.rewards.maths import accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from burnish.rewards.names import resolve
from burnish.rewards.scorer import Scorer
from burnish.rewards.style import (
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    think_format_reward,
)

__all__ = [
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
