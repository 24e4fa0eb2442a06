"""Hashes what a cached result depends on. Whatever cannot be hashed by its content has no key."""

import hashlib
import pickle
import re
import sys
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from burnish.data.cache import CachedList
from burnish.data.cells import TypedFloat
from burnish.data.storage import DiskList, LazyList

_LIBRARIES = ("transformers", "tokenizers", "jinja2", "datasets", "pyarrow", "numpy", "webencodings")
_ARROW_ROWS = 4096
# These attributes of a tokenizer say where it came from, or repeat what its backend holds.
_NOT_SETTINGS = ("name_or_path", "init_kwargs", "files_loaded", "deprecation_warnings", "_vocab", "_merges")
_TOKENIZER_METHODS = ("__call__", "_encode_plus", "apply_chat_template", "get_chat_template")
_TIME_FORMAT = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)|strftime_now\s+is\s""")
_RANDOM_TEMPLATE = re.compile(r"""[|"']\s*random\b|\bfilter\s+random\b|\blipsum\b""")


class _UnknownError(Exception):
    pass


class _ContentPickler(pickle.Pickler):
    """Writes plain values as pickle does, and a few other types by their content. It refuses the rest."""

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        return list, (), None, iter(_content(value))


def content_hash(*values: Any) -> str | None:
    """Hashes the values. Returns None if any holds an object of unknown behaviour, such as a function."""
    digest = hashlib.sha256()
    pickler = _ContentPickler(SimpleNamespace(write=digest.update), 4)
    pickler.fast = True  # Otherwise equal values would differ by which of their parts are the same object.
    try:
        pickler.dump(values)
    except (_UnknownError, ValueError, RecursionError):
        return None
    return digest.hexdigest()


def cache_key(*values: Any) -> str | None:
    """Like `content_hash`, but the key also changes with the code that would compute the result."""
    return content_hash(_code_version(), *values)


def files_key(files: Sequence[Path]) -> str | None:
    digests = []
    for path in files:
        try:
            with path.open("rb") as file:
                digests.append((path.suffixes, hashlib.file_digest(file, "sha256").hexdigest()))
        except OSError:
            return None
    return cache_key("files", digests)


def tokenizer_hash(tokenizer: Any, now: datetime) -> str | None:
    """Returns None for a tokenizer that has code of the user's, or that draws random numbers."""
    from transformers import PreTrainedTokenizerFast

    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return None
    code = [type(tokenizer), *(getattr(tokenizer, name) for name in _TOKENIZER_METHODS)]
    if not all(getattr(each, "__module__", "").startswith("transformers.") for each in code):
        return None
    backend, templates = tokenizer.backend_tokenizer, templates_of(tokenizer)
    is_random = any(getattr(backend.model, name, None) for name in ("dropout", "alpha"))
    if is_random or any(map(_RANDOM_TEMPLATE.search, templates)):
        return None
    tokenizer("")  # This resets the backend's truncation and padding, which are part of its text.
    try:
        text = backend.to_str()
    except Exception:  # The library raises a plain Exception for a step that is written in Python.
        return None
    settings = {
        name: value
        for name, value in sorted(vars(tokenizer).items())
        if value is not backend and name not in _NOT_SETTINGS and not name.endswith("_file")
    }
    return content_hash(
        type(tokenizer).__name__, text, settings, [_times_written(each, now) for each in templates]
    )


def templates_of(tokenizer: Any) -> list[str]:
    named = tokenizer.chat_template
    return list(named.values()) if isinstance(named, dict) else [named or ""]


def _times_written(template: str, now: datetime) -> list[str]:
    """Returns what the template's calls of `strftime_now` give, or the exact time if that cannot be told."""
    uses = _TIME_FORMAT.findall(template)
    if len(uses) != template.count("strftime_now"):
        return [now.isoformat()]
    return [now.strftime(form) for _, form in uses]


def _content(value: Any) -> Any:
    """Returns the values that determine `value`. The first names its kind."""
    kind = type(value)
    if kind is CachedList:
        return value
    if kind is LazyList and value.origin is not None:
        parts = [value.from_arrow, *value.origin]
    elif kind is DiskList:
        parts = [value.fingerprint]
    elif kind is TypedFloat:
        parts = [value.text]
    elif kind in (range, date, datetime, time, timedelta, Decimal):
        parts = [repr(value)]
    elif kind is np.ndarray or isinstance(value, np.number | np.bool_):
        parts = [str(value.dtype), value.tolist()]
    elif kind is getattr(sys.modules.get("tokenizers"), "AddedToken", None):
        parts = [repr(value)]
    elif is_plain_arrow(value):
        parts = [repr(value.features), value.format, _arrow_hash(value)]
    else:
        raise _UnknownError
    return [kind.__name__, *parts]


def is_plain_arrow(rows: Any) -> bool:
    """Whether this is a `datasets.Dataset` with no format or transform."""
    return type(rows) is getattr(sys.modules.get("datasets"), "Dataset", None) and rows.format["type"] is None


def _arrow_hash(dataset: Any) -> str:
    """Hashes the cells themselves. A dataset's own fingerprint says only how it was made."""
    import pyarrow

    digest = hashlib.sha256()
    for table in dataset.with_format("arrow").iter(_ARROW_ROWS):
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        digest.update(sink.getvalue())
    return digest.hexdigest()


@cache
def _code_version() -> tuple[str, ...]:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = (f"{name} {found.version}" for name in _LIBRARIES for found in distributions(name=name))
    return digest.hexdigest(), sys.version, sys.byteorder, *versions
