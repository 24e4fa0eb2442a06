"""Scores a model's completions with reward functions, alone or beside another model's."""

from burnish.configs.evaluation import EvalConfig
from burnish.evaluation.results import Evaluation
from burnish.evaluation.scoring import evaluate

__all__ = ["EvalConfig", "Evaluation", "evaluate"]
