"""The options of trainers and scripts, as dataclasses. Nothing here imports torch or transformers."""

from burnish.configs.offline import DPOConfig, OfflineConfig, RewardConfig, SFTConfig
from burnish.configs.online import GRPOConfig, OnlineConfig, PPOConfig, PRIMEConfig, RLOOConfig
from burnish.configs.training import TrainingConfig

__all__ = [
    "DPOConfig",
    "GRPOConfig",
    "OfflineConfig",
    "OnlineConfig",
    "PPOConfig",
    "PRIMEConfig",
    "RLOOConfig",
    "RewardConfig",
    "SFTConfig",
    "TrainingConfig",
]
