"""The trainers, with TRL's constructors. Each prepares data and models, and the engine does the rest."""

from burnish.trainers.base import Trainer
from burnish.trainers.offline import DPOTrainer, RewardTrainer, SFTTrainer
from burnish.trainers.online import GRPOTrainer, PPOTrainer, PRIMETrainer, RLOOTrainer

__all__ = [
    "DPOTrainer",
    "GRPOTrainer",
    "PPOTrainer",
    "PRIMETrainer",
    "RLOOTrainer",
    "RewardTrainer",
    "SFTTrainer",
    "Trainer",
]
