"""Turns files and rows into the token ids that the engine trains on."""

from burnish.data.columns import map_columns
from burnish.data.pairs import preference_dataset, reward_dataset
from burnish.data.prompts import PromptDataset
from burnish.data.sft import sft_dataset
from burnish.data.sources import load_dataset
from burnish.data.unpaired import unpaired_dataset

__all__ = [
    "PromptDataset",
    "load_dataset",
    "map_columns",
    "preference_dataset",
    "reward_dataset",
    "sft_dataset",
    "unpaired_dataset",
]
