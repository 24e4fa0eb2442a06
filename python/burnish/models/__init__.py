"""Hugging Face models into the engine, and out of it again."""

from burnish.models.live import LiveModel, Placement, load_classifier
from burnish.models.source import Source
from burnish.models.support import is_supported

__all__ = ["LiveModel", "Placement", "Source", "is_supported", "load_classifier"]
