"""The trainers, with TRL's constructors. Each prepares data and models, and the engine does the rest."""

from burnish.trainers.base import Trainer
from burnish.trainers.distillation import DistillationTrainer
from burnish.trainers.offline import (
    CPOTrainer,
    DPOTrainer,
    KTOTrainer,
    ORPOTrainer,
    RewardTrainer,
    SFTTrainer,
)
from burnish.trainers.online import GRPOTrainer, PPOTrainer, PRIMETrainer, RLOOTrainer

__all__ = [
    "CPOTrainer",
    "DPOTrainer",
    "DistillationTrainer",
    "GRPOTrainer",
    "KTOTrainer",
    "ORPOTrainer",
    "PPOTrainer",
    "PRIMETrainer",
    "RLOOTrainer",
    "RewardTrainer",
    "SFTTrainer",
    "Trainer",
]
