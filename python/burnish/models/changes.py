"""Detects a script's changes to a loaded model, cheaply enough to check at every step."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from burnish import _engine
from burnish.models import modules
from burnish.models.patches import MODULE_HOOKS

_SAMPLES_PER_TENSOR = 256


class ModuleSnapshot:
    """Keeps a shallow copy of every dictionary and list that describes a model, its configs and its code.

    With `with_edits`, an in-place write to a parameter also counts as a change.
    """

    def __init__(self, model: Any, *, with_edits: bool) -> None:
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        self._buffers = [
            buffer for name, buffer in model.named_buffers() if name.endswith(("inv_freq", "embed_scale"))
        ]
        self._with_edits = with_edits
        containers = list({id(one): one for one in _containers(model)}.values())
        # Most containers are empty hook dictionaries, which one `any` checks fastest.
        self._empty = [one for one in containers if not one]
        self._containers = [one for one in containers if one]
        self._copies = [one.copy() for one in self._containers]
        pairs = zip(self._containers, self._copies, strict=True)
        self._modes = [(live, copy) for live, copy in pairs if isinstance(live, dict) and "training" in live]
        self._state = self._read_state()
        self.requires_grad = self.read_requires_grad()

    def read_requires_grad(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def is_current(self) -> bool:
        """Whether the model is unchanged, ignoring `requires_grad` and training mode."""
        for live, copy in self._modes:
            copy["training"] = live["training"]
        try:
            same = not any(self._empty) and self._containers == self._copies
        except (RuntimeError, ValueError):  # A tensor was replaced, so `==` compared its elements.
            return False
        return same and self._read_state() == self._state

    def _read_state(self) -> object:
        parameters = [
            (
                one.data_ptr(),
                self._with_edits and one._version,
                len(one._backward_hooks or ()) + len(one._post_accumulate_grad_hooks or ()),
            )
            for one in self._parameters
        ]
        return parameters, list(map(type, self._modules)), [buffer.tolist() for buffer in self._buffers]


def _containers(model: Any) -> Iterator[Any]:
    from transformers.loss.loss_utils import LOSS_MAPPING
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as ATTENTION

    yield from (LOSS_MAPPING, ATTENTION._global_mapping, ATTENTION._local_mapping)
    yield from (getattr(torch.nn.modules.module, f"_global{store}") for store in MODULE_HOOKS)
    for kind in {kind for module in model.modules() for kind in type(module).__mro__}:
        yield vars(kind)
        if kind.__module__.startswith("transformers.models."):
            yield vars(sys.modules[kind.__module__])
    for owner in (*model.modules(), model.config, *getattr(model, "peft_config", {}).values()):
        # LoRA has many of these, and never calls them.
        if type(owner) in (torch.nn.ModuleDict, torch.nn.ParameterDict):
            yield from (owner._modules, owner._parameters)
            continue
        yield vars(owner)
        yield from (value for value in vars(owner).values() if isinstance(value, dict | list | set))


class WeightEdits:
    """Copies a script's edits of a loaded model, such as a reference, to the engine's copy of it.

    It compares a sample of each tensor, because an edit through `.data` leaves no other trace.
    """

    def __init__(self, module: Any, engine: _engine.Model) -> None:
        self._module, self._engine = module, engine
        self._samples = self._sample()

    def sync(self) -> None:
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
