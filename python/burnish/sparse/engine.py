"""What the table and the trainer both need in order to call the engine."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from burnish import _engine
from burnish.errors import BurnishError


def default_device() -> str:
    """A rank's own GPU, once it has joined the others."""
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else _engine.best_device()


@contextmanager
def calling() -> Iterator[None]:
    try:
        yield
    except _engine.Error as error:
        raise BurnishError(str(error)) from None
