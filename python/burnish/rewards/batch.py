"""The completions that reward functions score together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from burnish.data.messages import Content

RewardFunction: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Batch:
    """Lists with an item a completion (`prompts`, `completions`, `completion_ids` and the dataset's columns),
    each completion's index in the dataset, and the arguments that all of them share."""

    columns: dict[str, list[Any]]
    rows: list[int]
    shared: dict[str, Any]

    def of_row(self, row: int) -> "Batch":
        """One row's completions, with loggers that record nothing."""
        kept = [at for at, each in enumerate(self.rows) if each == row]
        columns = {name: [values[at] for at in kept] for name, values in self.columns.items()}
        silent = dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        return Batch(columns, [row] * len(kept), self.shared | silent)


def describe_rows(rows: Sequence[int]) -> str:
    numbers = [str(row + 1) for row in sorted(set(rows))]
    return f"{'row' if len(numbers) == 1 else 'rows'} {', '.join(numbers)} of the dataset"


def text_of(completion: Content) -> str:
    return completion if isinstance(completion, str) else str(completion[0]["content"])
