"""Limits on files of settings, YAML or JSON, far above any real one."""

from collections.abc import Callable, Iterable
from typing import Any

MOST_LEVELS = 100
MOST_VALUES = 1_000_000
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"


def check_extent(root: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    """Raises `ValueError` past a limit. A value counts each time that it is reached, as through an alias."""
    level, count = [root], 1
    for _ in range(MOST_LEVELS + 1):
        parents, level = level, []
        for parent in parents:
            level += children(parent)
            if count + len(level) > MOST_VALUES:
                raise ValueError(f"it has more than {MOST_VALUES:,} values, with any aliases written out")
        if not level:
            return
        count += len(level)
    raise ValueError(TOO_DEEP)
