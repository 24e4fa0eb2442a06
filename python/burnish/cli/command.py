"""The description of a subcommand."""

from collections.abc import Callable
from typing import NamedTuple


class Command(NamedTuple):
    """`run` gets an instance of each dataclass in `options`, and may return an exit status."""

    name: str
    summary: str
    options: tuple[type, ...]
    run: Callable[..., int | None]
