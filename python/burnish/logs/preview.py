"""Rows as the model will see them, for `dry_run`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from burnish import _engine

_ROWS = 3


def print_rows(rows: _engine.Dataset, tokenizer: Any, *, paired: bool) -> None:
    """A line for each stretch of tokens that is trained on, or only read. `paired` rows are preferences."""
    for index, (sequences, _) in enumerate(rows.fetch(list(range(min(rows.size() or _ROWS, _ROWS))))):
        for place, (ids, marks) in enumerate(sequences):
            part = ("chosen", "rejected")[place] if paired else f"sequence {place + 1}"
            trained = "" if marks is None else f", {sum(marks)} trained"
            print(
                f"Example {index + 1}{f', {part}' if len(sequences) > 1 else ''}: {len(ids)} tokens{trained}"
            )
            _print_tokens([tokenizer.decode([token]) for token in ids], marks or [0] * len(ids))


def _print_tokens(tokens: Sequence[str], marks: Sequence[int]) -> None:
    for mark, stretch in groupby(zip(tokens, marks, strict=True), key=lambda pair: pair[1]):
        # `repr` shows spaces, and spells out control characters.
        print(f"  {'trained' if mark else 'read':7}", *(repr(token) for token, _ in stretch))
