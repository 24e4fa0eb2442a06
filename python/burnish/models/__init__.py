"""Loads Hugging Face models into the engine, and saves them again."""

from burnish.models.choice import load_classifier, load_model
from burnish.models.engine_model import EngineModel, LoadOptions
from burnish.models.source import ModelSource
from burnish.models.support import is_supported

__all__ = ["EngineModel", "LoadOptions", "ModelSource", "is_supported", "load_classifier", "load_model"]
