"""What callbacks see of the engine's optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from burnish.errors import BurnishError
from burnish.models import LiveModel, modules


class _ReadOnlyGroup(dict[str, Any]):
    def __setitem__(self, name: str, value: Any) -> NoReturn:
        raise BurnishError(f"The optimizer's {name!r} cannot be set: change the option in args instead.")


class OptimizerView:
    """A callback's `optimizer` and `lr_scheduler`. They give the latest step's learning rate."""

    learning_rate = 0.0

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [_ReadOnlyGroup(lr=self.learning_rate)]

    def get_last_lr(self) -> list[float]:
        return [self.learning_rate]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The engine runs the optimizer and the schedule, so they have no {name} here.")


@contextmanager
def gradients_shown(model: LiveModel) -> Iterator[set[str]]:
    """Gives each parameter its gradient as `.grad`, and afterwards takes up any that were replaced.

    The set then has the names of those that were set to None, which the update must leave alone.
    """
    gradients, named = model.engine.gradients(), modules.by_engine_name(model.module)
    parameters = {name: named[name] for name in gradients if name in named and name not in model.frozen}
    dropped: set[str] = set()
    for name, parameter in parameters.items():
        parameter.grad = gradients[name]
    try:
        yield dropped
    finally:
        for name, parameter in parameters.items():
            if parameter.grad is None:
                dropped.add(name)
            elif parameter.grad.data_ptr() != gradients[name].data_ptr():
                gradients[name].copy_(parameter.grad)
            parameter.grad = None
