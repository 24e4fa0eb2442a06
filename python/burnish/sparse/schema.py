"""Which columns of a dataset a click model reads, and as what."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from burnish.configs.ctr import CTRConfig
from burnish.errors import BurnishError

USUAL_LABELS = ("label", "click")
# Databases export a missing value so. NA stays a category, since it is also a country.
NULL_VALUES = ("NULL", "null", "Null", "\\N")
# A table needs a slot, so a model whose columns are all numbers has this one, with the same key in every row.
BIAS_SLOT = ""
_MAX_NAMES_SHOWN = 50


@dataclass(frozen=True)
class DataSummary:
    """What the start of a dataset shows."""

    name: str
    columns: list[str]
    values: dict[str, int] = field(default_factory=dict)  # of a slot on a line, should it be numeric
    label: str | None = None  # where the format has a place for it
    numeric: list[str] = field(default_factory=list)  # likewise
    decimals: list[str] = field(default_factory=list)  # numbers, unless an option says otherwise

    def require(self, names: list[str], why: str) -> None:
        for name in names:
            if name not in self.columns:
                shown = ", ".join(self.columns[:_MAX_NAMES_SHOWN])
                raise BurnishError(f"{self.name} has no column {name!r}, {why}. Its columns are: {shown}.")


@dataclass(frozen=True)
class Schema:
    label: str
    widths: dict[str, int]  # of each category, in the order of the table's slots
    lists: list[str]
    list_separator: str
    numeric: dict[str, int]  # how many numbers each has
    null_values: list[str] = field(default_factory=lambda: list(NULL_VALUES))  # read as an empty cell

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
            # A rare slot may first come on any line.
            if role != "category_columns" or not summary.values:
                summary.require(names, f"which {role} names")
        named = Counter(name for names in roles.values() for name in names)
        if twice := [name for name, count in named.items() if count > 1]:
            where = " and ".join(role for role, names in roles.items() if twice[0] in names)
            raise BurnishError(f"The column {twice[0]!r} is named more than once, in {where}.")

        rest = [name for name in summary.columns if name not in named]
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

    def needed(self, *, labelled: bool) -> list[str]:
        return [*([self.label] if labelled else []), *filter(None, self.widths), *self.numeric]


def named_columns(config: CTRConfig) -> list[str]:
    """The columns that the options name."""
    lists = (config.numeric_columns, config.list_columns, config.category_columns, config.ignored_columns)
    named = [name for names in (*lists, config.slot_widths) for name in names or ()]
    return [*filter(None, [config.label_column]), *map(str, named)]
