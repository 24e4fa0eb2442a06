"""Scores a model by reward functions or by its loss, alone or against a baseline model."""

from burnish.configs.evaluation import EvalConfig
from burnish.evaluation.results import Evaluation
from burnish.evaluation.scoring import evaluate

__all__ = ["EvalConfig", "Evaluation", "evaluate"]
