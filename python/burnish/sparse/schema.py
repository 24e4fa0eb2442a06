"""Decides which columns of a dataset a click model reads, and in which role."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from burnish.configs.ctr import CTRConfig
from burnish.errors import BurnishError

USUAL_LABELS = ("label", "click")
# Databases export a missing value as one of these. NA stays a category, since it is also a country code.
NULL_VALUES = ("NULL", "null", "Null", "\\N")
# A table needs at least one slot. A model with only numeric columns gets this one, with the same key in every
# row.
BIAS_SLOT = ""
_MAX_NAMES_SHOWN = 50


@dataclass(frozen=True)
class DataSummary:
    """The columns that were found at the start of a dataset."""

    name: str
    columns: list[str]
    # This is the number of values that each slot has on a line.
    values: dict[str, int] = field(default_factory=dict)
    label: str | None = None  # Some formats fix the label column.
    numeric: list[str] = field(default_factory=list)  # Some formats fix the numeric columns.
    decimals: list[str] = field(default_factory=list)  # These are numeric unless an option says otherwise.

    def require(self, names: list[str], why: str) -> None:
        for name in names:
            if name not in self.columns:
                shown = ", ".join(self.columns[:_MAX_NAMES_SHOWN])
                raise BurnishError(f"{self.name} has no column {name!r}, {why}. Its columns are: {shown}.")


@dataclass(frozen=True)
class Schema:
    label: str
    widths: dict[str, int]  # The categories are in the order of the table's slots.
    lists: list[str]
    list_separator: str
    numeric: dict[str, int]  # This is the number of values in each numeric column.
    # These are read as an empty cell.
    null_values: list[str] = field(default_factory=lambda: list(NULL_VALUES))

    @classmethod
    def of(cls, summary: DataSummary, config: CTRConfig) -> Self:
        usual = [name for name in summary.columns if name.lower() in USUAL_LABELS]
        label = config.label_column or next(iter(usual), summary.label or USUAL_LABELS[0])
        ignored = config.ignored_columns or []
        roles = {
            "label_column": [label],
            "numeric_columns": config.numeric_columns
            or [name for name in summary.numeric if name not in ignored],
            "list_columns": config.list_columns or [],
            "category_columns": config.category_columns or [],
            "ignored_columns": ignored,
        }
        for role, names in roles.items():
            # In slot text, a rare slot may first appear on any line.
            if role != "category_columns" or not summary.values:
                summary.require(names, f"which {role} names")
        named = Counter(name for names in roles.values() for name in names)
        if twice := [name for name, count in named.items() if count > 1]:
            where = " and ".join(role for role, names in roles.items() if twice[0] in names)
            raise BurnishError(f"The column {twice[0]!r} is named more than once, in {where}.")

        rest = [name for name in summary.columns if name not in named and not is_only_id(name, config)]
        decimals = [] if config.category_columns else [name for name in rest if name in summary.decimals]
        rest = [name for name in rest if name not in decimals]
        numeric = [*roles["numeric_columns"], *decimals]
        categories = [*(config.category_columns or rest), *roles["list_columns"]]
        if not categories and numeric and not (summary.values or summary.numeric):
            categories = [BIAS_SLOT]
        if not categories:
            raise BurnishError(f"{summary.name} has no column left to be a category, and a table needs one.")
        widths = {str(name): width for name, width in (config.slot_widths or {}).items()}
        if unknown := [name for name in widths if name not in categories]:
            raise BurnishError(
                f"slot_widths names {unknown[0]!r}, which is not a category of {summary.name}."
            )
        return cls(
            label,
            {name: widths.get(name, config.embedding_dim) for name in categories},
            roles["list_columns"],
            config.list_separator,
            {name: summary.values.get(name, 1) for name in numeric},
        )

    @property
    def shape(self) -> tuple[int, int]:
        """An example's number of slots, and of numeric values."""
        return len(self.widths), sum(self.numeric.values())

    def needed(self, *, labelled: bool) -> list[str]:
        return [*([self.label] if labelled else []), *filter(None, self.widths), *self.numeric]


def is_only_id(name: str, config: CTRConfig) -> bool:
    """Whether id_columns names the column, and no option makes it a feature."""
    return name.lower() in map(str.lower, config.id_columns or ()) and name not in named_columns(config)


def named_columns(config: CTRConfig) -> list[str]:
    """Returns the columns that the options name."""
    lists = (config.numeric_columns, config.list_columns, config.category_columns, config.ignored_columns)
    named = [name for names in (*lists, config.slot_widths) for name in names or ()]
    return [*filter(None, [config.label_column]), *map(str, named)]
