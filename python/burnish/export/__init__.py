"""Turns a run, a checkpoint or an adapter into a model that servers load."""

from burnish.configs.export import ExportConfig
from burnish.export.exporter import Export, export

__all__ = ["Export", "ExportConfig", "export"]
