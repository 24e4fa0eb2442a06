"""Infers whether a column is numeric, because it has decimals, or categorical, as whole numbers are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from burnish.errors import BurnishError
from burnish.sparse.columns import is_text, trimmed, without_missing

INSPECTED_ROWS = 65536
# If a batch has no decimal, this many rows are enough to tell whether it is text.
_SAMPLED_ROWS = 64
_NUMBER = r"^[-+]?(\d[\d.,\pZ']*|[.,]\d+)([eE][-+]?\d{1,3})?$"
# pandas writes ids as 17.0, a spreadsheet writes long ones as 1.2E+15, and 12e345 is a hash.
_WHOLE = r"^[-+]?\d+([.,]0*|([.,]\d{1,5})?E\+?[1-9]\d|[eE]\d+)?$"
_EXPONENT = r"^[-+]?\d\.(?P<digits>\d+)[eE]\+?(?P<power>\d{1,2})$"
# With this many digits, a number in exponent form was written in full, not rounded.
_FULL_DIGITS = 12
# This matches dates, versions, addresses and lists, unless the separators mark thousands.
_PARTS = r"^\d+((\.\d+){2,}|(,\d+){2,})$"
_THOUSANDS = r"^\d{1,3}([.,]\d{2,3})+[.,]\d{3}$"
# A version-like cell among more decimals than this is treated as a mistake in a numeric column.
_DECIMALS_PER_VERSION = 100
_TELEPHONE = r"^[^.,eE]*[\pZ'][^.,eE]*$"
# This may be two ids or a decimal. A list of ids seldom has the zeros of 0,5 or 3,05.
_PAIR = r"^[1-9]\d*,[1-9]\d*$"
# -$1.50, 1.5% and 1.5 kg count as decimals, so that they are refused and not hashed.
_UNIT = (
    r"^[-+\x{2212}(]*([A-Z]{0,2}\p{Sc}|USD|EUR|GBP|JPY|CNY|INR)?\pZ*[-\x{2212}]?"
    r"|(\pZ*[\p{Sc}%\p{Han}]|\pZ[A-Za-z°/]{1,4}|[a-z]{2,3})?\)?$"
)


class ColumnTypes:
    """Counts the decimals, whole numbers and other text in each column of a dataset's first rows."""

    def __init__(self, batches: Iterable[pa.RecordBatch], columns: list[str], *, decimal_comma: bool) -> None:
        """With `decimal_comma`, 3,17 is known to be a number."""
        self._decimal_comma = decimal_comma
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        # These count the distinct values within each batch.
        self._distinct: dict[str, Counter[str]] = defaultdict(Counter)
        left = INSPECTED_ROWS
        for batch in batches if columns else ():
            for name in set(columns).intersection(batch.schema.names):
                cells = batch[name][:left]
                cells = cells if _may_have_fraction(cells) else cells[:_SAMPLED_ROWS]
                self._counts[name] += (counts := _count(cells))
                has_both = counts["decimal"] and counts["text"]
                self._distinct[name] += _count(trimmed(cells).unique()) if has_both else counts
            if (left := left - len(batch)) <= 0:
                break

    @property
    def decimals(self) -> list[str]:
        return [name for name in self._counts if self._is_decimal(name)]

    def _is_decimal(self, name: str) -> bool:
        """Whether the column has a decimal, and more numbers than other text by cells or distinct values."""
        counts, distinct = self._counts[name], self._distinct[name]
        if distinct["decimal"] <= distinct["version"] * _DECIMALS_PER_VERSION:
            return False
        if not any(each["decimal"] + each["whole"] > each["text"] for each in (counts, distinct)):
            return False
        if counts["pair"] == counts["decimal"] and not self._decimal_comma:
            raise BurnishError(
                f"The column {name!r} has cells of the form 3,17, which may be numbers or lists of ids. "
                "Name it in numeric_columns or in list_columns, or name the categories in category_columns."
            )
        return True

    def check(self, batch: pa.RecordBatch, categories: Iterable[str], place: Callable[[int], str]) -> None:
        """Raises at a decimal in a column that was inferred to hold ids."""
        for name in categories:
            is_ambiguous = name in self._counts and self._counts[name].keys() <= {"whole"}
            if is_ambiguous and _may_have_fraction(cells := batch[name]) and _count(cells)["decimal"]:
                row = next(row for row in range(len(cells)) if _count(cells[row : row + 1])["decimal"])
                raise BurnishError(
                    f"{place(row)}: {name} is {cells[row].as_py()!r:.40}, but has no decimal "
                    f"in the first {INSPECTED_ROWS:,} rows, so it may be a number or a category. "
                    "Name it in numeric_columns, or name the categories in category_columns."
                )


def _may_have_fraction(cells: pa.Array) -> bool:
    """A quick test that rules out most columns of ids."""
    if cells.type != pa.string():
        return not pa.types.is_integer(cells.type)
    text = bytes(cells.buffers()[2] or b"")
    return b"." in text or b"," in text or (b"-" in text and b"e-" in text.lower())


def _count(cells: pa.Array) -> Counter[str]:
    """Counts cells by kind, ignoring missing ones. A version also counts as text, and a pair as a decimal."""
    if hasattr(cells.type, "value_field") and pa.types.is_floating(cells.type.value_type):
        cells = cells.flatten()
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        values = np.asarray(cells.cast(pa.float64(), safe=False))
        whole = int((values == np.floor(values)).sum())
        return Counter(decimal=int((~np.isnan(values)).sum()) - whole, whole=whole)
    if not is_text(cells):
        return Counter(text=len(cells))
    # Most decimals need no closer look.
    usual, text = _split(trimmed(cells).drop_null(), r"^-?\d+\.0*[1-9]\d*$")
    text = without_missing(text).drop_null()
    plain, rest = _split(text, _NUMBER)
    if len(bare := _split(rest, r"^[^a-z\d]{0,6}\d")[0]):
        bare, _ = _split(pc.replace_substring_regex(bare, _UNIT, ""), _NUMBER)
    whole, numbers = _split(pa.concat_arrays([plain, bare]), _WHOLE)
    parts, numbers = _split(_split(numbers, _TELEPHONE)[1], _PARTS)
    thousands, versions = _split(parts, _THOUSANDS)
    exact = _whole_exponents(_split(numbers, _EXPONENT)[0])
    # 1.234.567 may be a number or an address, so it decides nothing.
    decimals = len(numbers) - exact + len(_split(thousands, ",")[0])
    return Counter(
        decimal=len(usual) + decimals,
        whole=len(whole) + exact,
        text=len(text) - len(whole) - exact - decimals,
        version=len(versions),
        pair=len(_split(numbers, _PAIR)[0]),
    )


def _split(text: pa.Array, pattern: str) -> tuple[pa.Array, pa.Array]:
    """Returns the cells that match the pattern, and the others."""
    if not len(text):
        return text, text  # This saves Arrow from compiling the pattern.
    matches = pc.match_substring_regex(text, pattern)
    return text.filter(matches), text.filter(pc.invert(matches))


def _whole_exponents(text: pa.Array) -> int:
    """Counts the whole numbers in exponent form that were not rounded, such as ids from `numpy.savetxt`."""
    digits, powers = pc.extract_regex(text, _EXPONENT).flatten()
    values = np.asarray(text.cast(pa.float64()))
    is_full = np.asarray(pc.utf8_length(digits)) >= np.minimum(powers.cast(pa.int64()), _FULL_DIGITS)
    return int((is_full & (values == np.floor(values))).sum())
