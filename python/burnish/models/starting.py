"""The weights that a model had before training, for a reference that is needed only later."""

import dataclasses
from collections.abc import Callable

import torch

from burnish.errors import BurnishError
from burnish.models.fingerprints import sample_step
from burnish.models.live import LiveModel
from burnish.models.source import Source


class StartingWeights:
    """Keeps no copy of them. It reads the model's files again, if those still hold the same weights."""

    def __init__(self, source: Source) -> None:
        # The weights of a loaded model's adapter are in no file.
        has_files = source.files.name and not (source.module is not None and source.lora)
        self._source = dataclasses.replace(source.copied(), module=None) if has_files else None
        self._samples: dict[str, list[float]] = {}

    @property
    def is_checkpoint(self) -> bool:
        files = self._source and (self._source.adapter_files or self._source.files)
        return bool(files and files.is_local and files.find("checkpoint.json"))

    def record(self, model: LiveModel) -> None:
        if self._source:
            self._samples = _samples_of(model)

    def load(self, load: Callable[[Source], LiveModel]) -> LiveModel | None:
        if self._source is None:
            return None
        try:
            model = load(self._source.copied())
        except BurnishError:
            return None
        return model if _samples_of(model).items() <= self._samples.items() else None


def _samples_of(model: LiveModel) -> dict[str, list[float]]:
    """In bfloat16, which is how a model that does not train may hold them."""
    engine = model.engine
    return {
        name: engine.sample(name, sample_step(shape)).to(torch.bfloat16).tolist()
        for name, shape in engine.shapes().items()
    }
