"""How a resumed run's options differ from its checkpoint's."""

from collections.abc import Mapping
from typing import Any


def changes_between(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{name} was {earlier[name]!r}, and is now {value!r}"
        for name, value in now.items()
        if earlier.get(name, value) != value
    }
