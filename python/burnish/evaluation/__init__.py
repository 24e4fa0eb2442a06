"""Scores a model's completions with reward functions, alone or against a baseline model."""

from burnish.configs.evaluation import EvalConfig
from burnish.evaluation.results import Evaluation
from burnish.evaluation.scoring import evaluate

__all__ = ["EvalConfig", "Evaluation", "evaluate"]
