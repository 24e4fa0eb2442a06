"""Limits on the size of YAML and JSON settings files, far above any real one."""

from collections.abc import Callable, Iterable
from typing import Any

MAX_DEPTH = 100
MAX_VALUES = 1_000_000
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def check_size(root: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    """Raises `ValueError` if a limit is exceeded. A value counts again for each alias that reaches it."""
    level, count = [root], 1
    for _ in range(MAX_DEPTH + 1):
        parents, level = level, []
        for parent in parents:
            level += children(parent)
            if count + len(level) > MAX_VALUES:
                raise ValueError(f"it has more than {MAX_VALUES:,} values, with any aliases written out")
        if not level:
            return
        count += len(level)
    raise ValueError(TOO_DEEP)
