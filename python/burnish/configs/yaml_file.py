"""Reads a YAML file of options. The type of each option decides whether `007` is text or a number."""

import dataclasses
import os
import re
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from yaml.constructor import SafeConstructor

from burnish.configs.limits import TOO_DEEP, check_size
from burnish.configs.values import TEXT_KEYS, alternatives, kind_of
from burnish.errors import BurnishError
from burnish.installed import recipes

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 also finds numbers in 007, 0x1F and 1:30.
_DECIMAL = re.compile(r"[-+]?(0|[1-9][\d_]*)?(\.[\d_]*)?([eE][-+]?\d+)?|[-+]?\.(inf|nan)", re.IGNORECASE)
# YAML 1.1 does not read 1e-6 as a number.
_EXPONENT = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)[eE][-+]?\d{1,2}")


class _Printed:
    """Marks a value that ends up in text. It is read as a number only if that prints as it was typed."""


def read_options(
    path: str | os.PathLike[str], hints: Mapping[str, Any] = {}, names: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Returns a YAML file's options under their main `names`, and puts its `env` into the environment."""
    try:
        root = yaml.compose(_locate(path).read_bytes(), yaml.SafeLoader)
        check_size(root, _children)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold `option: value` lines.")
        nodes = _entries(root, names)
        variables = _value(nodes.pop("env"), dict[str, str]) if "env" in nodes else {}
        if not isinstance(variables, dict):
            raise ValueError("`env` must hold `NAME: value` lines.")
        hints = {**hints, "chat_template_kwargs": dict[str, _Printed]}
        options = {name: _field(node, hints.get(name, _Printed)) for name, node in nodes.items()}
        os.environ.update({name: "" if text is None else str(text) for name, text in variables.items()})
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        reason = TOO_DEEP if isinstance(error, RecursionError) else error
        raise BurnishError(f"Cannot read the options in {path}: {reason}") from error
    return options


def _locate(path: str | os.PathLike[str]) -> Path:
    """Finds the file. A bare name that is not a file is the name of a shipped recipe."""
    if Path(path).is_file() or Path(path).name != os.fspath(path):
        return Path(path)
    if recipe := recipes().get(os.fspath(path).removesuffix(".yaml")):
        return recipe
    raise ValueError(f"there is no such file. The shipped recipes are {', '.join(recipes())}.")


def _children(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _entries(node: yaml.Node, names: Mapping[str, str] = {}) -> dict[str, yaml.Node]:
    """Returns a mapping's values by key.

    Its keys may override those that `<<` merges in, but may not repeat.
    """
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"line {node.start_mark.line + 1} must hold `name: value` pairs.")
    merged: dict[str, yaml.Node] = {}
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"the key on line {line} must be a name.")
        if key.tag == f"{_TAG}merge":
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _entries(source, names) | merged
            continue
        first_key, first = own.setdefault(names.get(key.value, key.value), (key, value))
        if first is not value and _value(first, _Printed) != _value(value, _Printed):
            raise ValueError(
                f"{key.value} on line {line} repeats {first_key.value} on line "
                f"{first_key.start_mark.line + 1}, with another value. Keep only one."
            )
    return merged | {name: value for name, (_, value) in own.items()}


def _field(node: yaml.Node, hint: Any) -> Any:
    """Reads an option's value. Here null always unsets, but in a list or mapping of text it is text."""
    return None if node.tag == f"{_TAG}null" else _value(node, hint)


def _value(node: yaml.Node, hint: Any) -> Any:
    if isinstance(node, yaml.ScalarNode):
        is_number = hint is Any and node.style is None and _EXPONENT.fullmatch(node.value)
        return float(node.value) if is_number else _scalar(node, hint)
    if node.tag not in (f"{_TAG}seq", f"{_TAG}map"):
        return _construct(node)
    members = {kind_of(member): typing.get_args(member) for member in alternatives(hint)}
    untyped = _Printed if hint is _Printed else Any
    if isinstance(node, yaml.SequenceNode):
        item, *_ = members.get(list) or members.get(tuple) or (untyped,)
        return [_value(each, item) for each in node.value]
    entries = _entries(node)
    for kind in (*members, *members.get(list, ())):
        if dataclasses.is_dataclass(kind):
            fields = typing.get_type_hints(kind)
            return {name: _field(each, fields.get(name, Any)) for name, each in entries.items()}
    key_type, item = members.get(dict) or (Any, untyped)
    keys = {key.value: _scalar(key, key_type) for key, _ in node.value}
    return {
        keys.get(name, name): _field(each, str) if name in TEXT_KEYS else _value(each, item)
        for name, each in entries.items()
    }


def _scalar(node: yaml.ScalarNode, hint: Any) -> Any:
    text, tag = node.value, node.tag.removeprefix(_TAG)
    if tag in ("str", "timestamp", "value", "merge"):
        return text
    kinds = _kinds(hint)
    if tag in ("int", "float") and not _DECIMAL.fullmatch(text):
        if str in kinds or not kinds & {int, float}:
            return text
        if text.lstrip("+-").isdecimal():
            return int(text)  # A leading zero does not mean octal.
    value = _construct(node)
    if str in kinds and type(value) not in kinds and text:
        return text
    return text if hint is _Printed and tag in ("int", "float") and str(value) != text else value


def _kinds(hint: Any) -> set[Any]:
    """Returns the scalar types that a hint accepts. A single item may stand for a list."""
    kinds: set[Any] = set()
    for member in alternatives(hint):
        kind, items = kind_of(member), typing.get_args(member)
        if kind is Literal:
            kinds.update(map(type, items))
        elif kind in (list, tuple) and items:
            kinds |= _kinds(items[0]) - {types.NoneType}
        elif isinstance(kind, type) and (
            issubclass(kind, str | os.PathLike) or dataclasses.is_dataclass(kind)
        ):
            kinds.add(str)  # An entry of `datasets` may be only a path.
        else:
            kinds.add(kind)
    return kinds


def _construct(node: yaml.Node) -> Any:
    try:
        return SafeConstructor().construct_object(node, deep=True)
    except KeyError as error:
        raise ValueError(f"line {node.start_mark.line + 1} has a value that does not fit its tag.") from error
