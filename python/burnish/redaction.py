"""Keeps credentials out of what is printed, saved or sent to a tracker."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"
# Names such as eos_token refer to a tokenizer's tokens, and are not secrets.
_SECRET = re.compile(
    r"token|authorization|(.*_)?((hub|hf|auth|access|api|session)_token|(api|access)_key|secret|password)"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def is_secret(name: object) -> bool:
    return bool(_SECRET.fullmatch(str(name).lower().replace("-", "_")))


def redacted(value: Any, *, drop: bool = False) -> Any:
    """Returns a JSON value with its secrets, at any depth, replaced by `HIDDEN` or dropped."""
    if isinstance(value, dict):
        secrets = [name for name, each in value.items() if is_secret(name) and each and isinstance(each, str)]
        kept = (name for name in value if not (drop and name in secrets))
        return {name: HIDDEN if name in secrets else redacted(value[name], drop=drop) for name in kept}
    if isinstance(value, list):
        return [redacted(each, drop=drop) for each in value]
    return _URL_LOGIN.sub(HIDDEN, value) if isinstance(value, str) else value


def without_secrets(words: Sequence[str]) -> list[str]:
    """Returns a command line without its secret flags, and without the secrets inside other flags' values."""
    starts = [at for at, word in enumerate(words) if at == 0 or word.startswith("--")]
    kept: list[str] = []
    for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
        flag, equals, first = words[start].partition("=")
        values = [*([first] if equals else []), *words[start + 1 : end]]
        clean = [] if is_secret(flag.removeprefix("--")) else _values_without_secrets(values)
        if clean == values:
            kept += words[start:end]
        elif clean:
            kept += [flag, *clean]
    return kept


def _values_without_secrets(words: list[str]) -> list[str]:
    """Removes the secrets from a mapping that is given as JSON or as `key=value` words."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(" ".join(words))
        clean = redacted(value, drop=True)
        return words if clean == value else [json.dumps(clean)]
    pairs = (word.partition("=") for word in words)
    return [
        redacted(key + equals + (_values_without_secrets([value])[0] if value.startswith("{") else value))
        for key, equals, value in pairs
        if not (equals and is_secret(key))
    ]
