"""Burnish post-trains language models behind TRL's interface."""

import importlib
import sys
from typing import TYPE_CHECKING

from burnish import trl_modules
from burnish.configs import (
    CPOConfig,
    DatasetConfig,
    DatasetMixtureConfig,
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    ModelConfig,
    ORPOConfig,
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
from burnish.configs.not_built import INSTEAD, placeholder
from burnish.errors import BurnishError

__version__ = "0.1.0"

__all__ = [
    "BurnishError",
    "CPOConfig",
    "CPOTrainer",
    "CTRConfig",
    "CTRTrainer",
    "DPOConfig",
    "DPOTrainer",
    "DataCollatorForCompletionOnlyLM",
    "DataCollatorForLanguageModeling",
    "DataCollatorForPreference",
    "DataCollatorForUnpairedPreference",
    "DatasetConfig",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "ModelConfig",
    "ORPOConfig",
    "ORPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "PRIMEConfig",
    "PRIMETrainer",
    "PolicyLoss",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "RichProgressCallback",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "SparseTable",
    "TrlParser",
    "apply_chat_template",
    "clone_chat_template",
    "create_reference_model",
    "extract_prompt",
    "get_dataset",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
    "init_zero_verbose",
    "is_conversational",
    "is_conversational_from_value",
    "maybe_apply_chat_template",
    "maybe_convert_to_chatml",
    "maybe_extract_prompt",
    "maybe_unpair_preference_dataset",
    "policy_loss",
    "rewards",
    "setup_chat_format",
    "unpair_preference_dataset",
]

trl_modules.register(sys.modules[__name__], {*__all__, *INSTEAD})

if TYPE_CHECKING:
    from burnish import rewards
    from burnish.custom import PolicyLoss, policy_loss
    from burnish.data.conversions import (
        apply_chat_template,
        extract_prompt,
        is_conversational,
        is_conversational_from_value,
        maybe_apply_chat_template,
        maybe_convert_to_chatml,
        maybe_extract_prompt,
        maybe_unpair_preference_dataset,
        unpair_preference_dataset,
    )
    from burnish.data.mixtures import get_dataset
    from burnish.sparse.table import SparseTable
    from burnish.sparse.trainer import CTRTrainer
    from burnish.trainers import (
        CPOTrainer,
        DistillationTrainer,
        DPOTrainer,
        GRPOTrainer,
        KTOTrainer,
        ORPOTrainer,
        PPOTrainer,
        PRIMETrainer,
        RewardTrainer,
        RLOOTrainer,
        SFTTrainer,
    )
    from burnish.trainers.trl_collators import (
        DataCollatorForCompletionOnlyLM,
        DataCollatorForLanguageModeling,
        DataCollatorForPreference,
        DataCollatorForUnpairedPreference,
    )
    from burnish.trainers.trl_helpers import (
        RichProgressCallback,
        clone_chat_template,
        create_reference_model,
        init_zero_verbose,
        setup_chat_format,
    )
else:

    def __getattr__(name):
        """Imports the trainers and rewards on first use, since torch and transformers take seconds."""
        if name in ("_engine", "_sparse"):
            return importlib.import_module("burnish.installed").import_library(name)
        if name == "rewards":
            return importlib.import_module("burnish.rewards")
        if module := {"SparseTable": "table", "CTRTrainer": "trainer"}.get(name):
            return getattr(importlib.import_module(f"burnish.sparse.{module}"), name)
        helpers = ("trainers.trl_collators", "trainers.trl_helpers")
        for module in ("data.mixtures", "data.conversions", "custom", "trainers", *helpers):
            if name in __all__ and hasattr(found := importlib.import_module(f"burnish.{module}"), name):
                return getattr(found, name)
        if name in INSTEAD:
            return placeholder(name)
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
