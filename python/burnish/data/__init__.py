"""Turns files and rows into the token ids that the engine trains on."""

from burnish.data.columns import map_columns
from burnish.data.pairs import preference_dataset, reward_dataset
from burnish.data.prompts import prompt_dataset
from burnish.data.sft import sft_dataset
from burnish.data.sources import load_dataset

__all__ = [
    "load_dataset",
    "map_columns",
    "preference_dataset",
    "prompt_dataset",
    "reward_dataset",
    "sft_dataset",
]
