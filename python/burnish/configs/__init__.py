"""The options of trainers and scripts, as dataclasses. Nothing here imports torch or transformers."""

from burnish.configs.distillation import DistillationConfig
from burnish.configs.offline import (
    CPOConfig,
    DPOConfig,
    KTOConfig,
    OfflineConfig,
    ORPOConfig,
    RewardConfig,
    SFTConfig,
)
from burnish.configs.online import GRPOConfig, OnlineConfig, PPOConfig, PRIMEConfig, RLOOConfig
from burnish.configs.parser import TrlParser
from burnish.configs.scripts import (
    DatasetConfig,
    DatasetMixtureConfig,
    ModelConfig,
    ReferenceArguments,
    RewardArguments,
    ScriptArguments,
    get_kbit_device_map,
    get_peft_config,
    get_quantization_config,
)
from burnish.configs.training import TrainingConfig

TRAINER_CONFIGS: tuple[type[TrainingConfig], ...] = (
    SFTConfig,
    RewardConfig,
    DPOConfig,
    KTOConfig,
    ORPOConfig,
    CPOConfig,
    GRPOConfig,
    RLOOConfig,
    PPOConfig,
    PRIMEConfig,
    DistillationConfig,
)

__all__ = [
    "TRAINER_CONFIGS",
    "CPOConfig",
    "DPOConfig",
    "DatasetConfig",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "GRPOConfig",
    "KTOConfig",
    "ModelConfig",
    "ORPOConfig",
    "OfflineConfig",
    "OnlineConfig",
    "PPOConfig",
    "PRIMEConfig",
    "RLOOConfig",
    "ReferenceArguments",
    "RewardArguments",
    "RewardConfig",
    "SFTConfig",
    "ScriptArguments",
    "TrainingConfig",
    "TrlParser",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
]
