"""Converts a value from Python, YAML or a command line to the type that its option declares."""

import contextlib
import enum
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_TRUTH = {"true": True, "yes": True, "y": True, "t": True, "1": True}
_TRUTH |= {"false": False, "no": False, "n": False, "f": False, "0": False}
# In a mapping such as model_init_kwargs, the values of these keys are text even if they look like numbers.
TEXT_KEYS = ("revision", "code_revision", "subfolder", "variant", "cache_dir", "token")
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    dict: "a mapping (JSON, or key=value)",
    Callable: "a function",
    types.NoneType: "None",
}


def alternatives(hint: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or the type alone."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def kind_of(hint: Any) -> Any:
    """Returns the container type, such as `list` for `list[str]`."""
    return typing.get_origin(hint) or hint


def describe(hint: Any) -> str:
    """Describes a type in words, for an error message."""
    words = []
    for member in alternatives(hint):
        kind, items = kind_of(member), typing.get_args(member)
        if kind in (list, tuple):
            count = f" of {len(items)}" if kind is tuple and ... not in items else ""
            words.append(f"a list{count}, each {describe(items[0])}" if items else "a list")
        elif kind is typing.Literal:
            words += map(repr, items)
        else:
            words.append(_WORDS.get(kind) or getattr(kind, "__name__", str(kind)))
    return " or ".join(words)


def conform(value: Any, hint: Any) -> Any:
    """Converts `value` to the type `hint`, or raises ValueError. In a union, its own type is tried first."""
    for member in sorted(alternatives(hint), key=lambda member: kind_of(member) is not type(value)):
        with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
            return _convert(value, member)
    raise ValueError(f"must be {describe(hint)}, but is {value!r}")


def _convert(value: Any, hint: Any) -> Any:
    kind, items = kind_of(hint), typing.get_args(hint)
    if kind is Any:
        return value
    plain = value.value if isinstance(value, enum.Enum) else value
    if kind is typing.Literal:
        return {str(item): item for item in items}[str(plain)]
    if kind in (list, tuple):
        return kind(_sequence(value, items if kind is tuple and ... not in items else None, (*items, Any)[0]))
    if kind is dict:
        return _mapping(plain, of_text=items[1:] == (str,))
    if kind is Callable and not callable(value):
        raise ValueError(value)
    if kind in _CONVERTERS:
        return _CONVERTERS[kind](plain)
    return kind(value) if isinstance(value, str) else value


def _sequence(value: Any, fixed: tuple[Any, ...] | None, item: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple | set) else [value]
    return [conform(one, hint) for one, hint in zip(values, fixed or [item] * len(values), strict=True)]


def _none(value: Any) -> None:
    if value not in (None, "None", "none", "null", ["None"], ["none"], ["null"]):
        raise ValueError(value)


def _float(value: Any) -> float:
    # YAML 1.1 reads 2e-5 as text.
    if (
        isinstance(value, bool)
        or not isinstance(value, str | numbers.Real)
        or not math.isfinite(float(value))
    ):
        raise ValueError(value)
    return float(value)


def _int(value: Any) -> int:
    if not _float(value).is_integer():
        raise ValueError(value)
    return int(value) if str(value).isdigit() else int(float(value))


def _text(value: Any) -> str:
    # YAML 1.1 reads the `no` of `eval_strategy: no` as false.
    if value is False:
        return "no"
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | numbers.Real):
        raise ValueError(value)
    return str(value)


def _mapping(value: Any, *, of_text: bool) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    words = [value] if isinstance(value, str) else value
    if all(re.match(r"[^{=]+=", word) for word in words):
        pairs = (word.split("=", 1) for word in words)
        return {key: text if of_text or key in TEXT_KEYS else _literal(text) for key, text in pairs}
    return {**json.loads(" ".join(words))}


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


_CONVERTERS: Mapping[Any, Callable[[Any], Any]] = {
    types.NoneType: _none,
    bool: lambda value: _TRUTH[str(value).lower()],
    int: _int,
    float: _float,
    str: _text,
}


def parse_bytes(size: int | str) -> int:
    """Returns a number of bytes, from a count or from text such as "12GiB" or "500 MB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise ValueError(f'must be a number of bytes or a size such as "12GiB", but is {size!r}')
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def as_switch(value: Any) -> Any:
    """Reads a value as a boolean if it spells one, for an option that takes a boolean or text."""
    return {"true": True, "false": False}.get(str(value).lower(), value)


def is_true(value: Any) -> bool:
    """Reads a boolean from an environment variable."""
    return str(value).lower() == "on" or _TRUTH.get(str(value).lower(), False)


def read_mapping(value: Any) -> dict[str, Any]:
    """Reads a mapping, JSON text, `key=value` text or the path of a JSON file. Raises `ValueError`."""
    try:
        if isinstance(value, str | os.PathLike) and not re.search("[{=]", str(value)):
            value = json.loads(Path(value).expanduser().read_bytes())
        return dict(conform(value or {}, dict))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot be read: {error}. Give a mapping or a JSON file") from error


def timeout_problems(seconds: int) -> list[str]:
    most = 10**7
    return [] if 1 <= seconds <= most else [f"ddp_timeout must be from 1 to {most:,}, but is {seconds}."]
