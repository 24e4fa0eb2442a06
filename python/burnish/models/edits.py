"""Follows a script's edits to a loaded model of which the engine has a copy, such as a reference."""

from typing import Any

import torch

from burnish import _engine
from burnish.models import modules

_SAMPLES_PER_TENSOR = 256


class WeightEdits:
    """It compares a sample of each tensor, because an edit through `.data` leaves no other trace."""

    def __init__(self, module: Any, engine: _engine.Model) -> None:
        self._module, self._engine = module, engine
        self._samples = self._sample()

    def follow(self) -> None:
        earlier, self._samples = self._samples, self._sample()
        if earlier.device == self._samples.device and torch.equal(earlier, self._samples):
            return
        parameters = modules.by_engine_name(self._module)
        for name, shape in self._engine.shapes().items():
            if name in parameters and list(parameters[name].shape) == shape:
                self._engine.assign(name, parameters[name].detach())

    def _sample(self) -> torch.Tensor:
        flat = (parameter.detach().flatten() for parameter in self._module.parameters())
        samples = [values[:: len(values) // _SAMPLES_PER_TENSOR + 1].float() for values in flat]
        return torch.cat([sample.to(samples[0].device) for sample in samples])
