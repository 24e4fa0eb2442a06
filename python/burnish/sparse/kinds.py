"""Tells a column of decimals, which are numbers, from one of categories, which may be whole numbers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from burnish.errors import BurnishError
from burnish.sparse.columns import is_text, trimmed, without_missing

SURVEYED_ROWS = 65536
# Enough of a batch that has no decimal to tell whether it is text.
_SAMPLED_ROWS = 64
_NUMBER = r"^[-+]?(\d[\d.,\pZ']*|[.,]\d+)([eE][-+]?\d{1,3})?$"
# pandas writes ids as 17.0, a spreadsheet writes long ones as 1.2E+15, and 12e345 is a hash.
_WHOLE = r"^[-+]?\d+([.,]0*|([.,]\d+)?[eE]\+?[1-9]\d|[eE]\d+)?$"
# Dates, versions, addresses and telephone numbers.
_NOT_A_NUMBER = r"^\d+(\.\d+){2,}$|^[^.,eE]*[\pZ'][^.,eE]*$"


class Kinds:
    """Counts the decimals, whole numbers and other text in each column of a dataset's first rows."""

    def __init__(self, batches: Iterable[pa.RecordBatch], columns: list[str]) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        left = SURVEYED_ROWS
        for batch in batches if columns else ():
            for name in set(columns).intersection(batch.schema.names):
                cells = batch[name][:left]
                self._counts[name] += _count(cells if _may_have_fraction(cells) else cells[:_SAMPLED_ROWS])
            if (left := left - len(batch)) <= 0:
                break

    @property
    def decimals(self) -> list[str]:
        """The columns that have a decimal, and more numbers than other text."""
        counts = self._counts.items()
        return [name for name, n in counts if n["decimal"] and n["decimal"] + n["whole"] > n["text"]]

    def checked(
        self, batches: Iterable[pa.RecordBatch], categories: Iterable[str], place: Callable[[int], str]
    ) -> Iterator[pa.RecordBatch]:
        """Raises at a decimal in a column that became a category for having only whole numbers."""
        doubtful = [
            name for name in categories if name in self._counts and self._counts[name].keys() <= {"whole"}
        ]
        first = 0
        for batch in batches:
            for name in doubtful:
                if _may_have_fraction(cells := batch[name]) and _count(cells)["decimal"]:
                    row = next(row for row in range(len(cells)) if _count(cells[row : row + 1])["decimal"])
                    raise BurnishError(
                        f"{place(first + row)}: {name} is {cells[row].as_py()!r:.40}, but has no decimal "
                        f"in the first {SURVEYED_ROWS:,} rows, so it may be a number or a category. "
                        "Name it in numeric_columns, or name the categories in category_columns."
                    )
            first += len(batch)
            yield batch


def _may_have_fraction(cells: pa.Array) -> bool:
    """A quick test, which a column of ids fails."""
    if cells.type != pa.string():
        return not pa.types.is_integer(cells.type)
    text = bytes(cells.buffers()[2] or b"")
    return b"." in text or b"," in text or (b"-" in text and b"e-" in text.lower())


def _count(cells: pa.Array) -> Counter[str]:
    """Missing values are not counted."""
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        values = np.asarray(cells.cast(pa.float64(), safe=False))
        whole = int((values == np.floor(values)).sum())
        return Counter(decimal=int((~np.isnan(values)).sum()) - whole, whole=whole)
    if not is_text(cells):
        return Counter(text=len(cells))
    # $1.50 and 1.5% count as decimals, so that they are refused and not hashed.
    text = pc.utf8_trim(without_missing(trimmed(cells)).drop_null(), "$€£¥% ")
    others = text.filter(pc.invert(pc.match_substring_regex(text, _WHOLE)))
    numbers = others.filter(pc.match_substring_regex(others, _NUMBER))
    decimals = pc.match_substring_regex(numbers, _NOT_A_NUMBER).false_count
    return Counter(decimal=decimals, whole=len(text) - len(others), text=len(others) - decimals)
