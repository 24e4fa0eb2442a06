"""Burnish post-trains language models behind TRL's interface."""

import importlib
from typing import TYPE_CHECKING

from burnish.configs import (
    DatasetConfig,
    DatasetMixtureConfig,
    DPOConfig,
    GRPOConfig,
    ModelConfig,
    PPOConfig,
    PRIMEConfig,
    RewardConfig,
    RLOOConfig,
    ScriptArguments,
    SFTConfig,
    TrlParser,
    get_kbit_device_map,
    get_peft_config,
    get_quantization_config,
)
from burnish.configs.ctr import CTRConfig
from burnish.errors import BurnishError

__version__ = "0.1.0"

__all__ = [
    "BurnishError",
    "CTRConfig",
    "CTRTrainer",
    "DPOConfig",
    "DPOTrainer",
    "DatasetConfig",
    "DatasetMixtureConfig",
    "GRPOConfig",
    "GRPOTrainer",
    "ModelConfig",
    "PPOConfig",
    "PPOTrainer",
    "PRIMEConfig",
    "PRIMETrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "SparseTable",
    "TrlParser",
    "get_dataset",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
    "rewards",
]

if TYPE_CHECKING:
    from burnish import rewards
    from burnish.data.mixtures import get_dataset
    from burnish.sparse.table import SparseTable
    from burnish.sparse.trainer import CTRTrainer
    from burnish.trainers import (
        DPOTrainer,
        GRPOTrainer,
        PPOTrainer,
        PRIMETrainer,
        RewardTrainer,
        RLOOTrainer,
        SFTTrainer,
    )
else:

    def __getattr__(name):
        """Imports the trainers and rewards on first use, since torch and transformers take seconds."""
        if name in ("_engine", "_sparse"):
            return importlib.import_module("burnish.installed").import_library(name)
        if name == "rewards":
            return importlib.import_module("burnish.rewards")
        if name == "get_dataset":
            return importlib.import_module("burnish.data.mixtures").get_dataset
        if module := {"SparseTable": "table", "CTRTrainer": "trainer"}.get(name):
            return getattr(importlib.import_module(f"burnish.sparse.{module}"), name)
        if name in __all__:
            return getattr(importlib.import_module("burnish.trainers"), name)
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
