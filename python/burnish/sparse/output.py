"""What a click model's run writes in its folder and on the terminal. Only rank 0 writes."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from burnish.logs.files import append_lines, read_lines, replace_lines, replacing
from burnish.logs.output import prepare_output
from burnish.ranks.joining import Ranks

_HEADLINES = ("loss", "train_loss", "examples_per_second", "eval_auc", "eval_logloss", "table_rows")
_OF_THE_DISK = ("ram_hit_rate", "disk_reads")
_COUNTS = ("rows", "reads", "bytes", "examples", "epoch")


class Journal:
    """The lines of metrics.jsonl."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._file, self._ranks = folder / "metrics.jsonl", ranks
        self.entries: list[dict[str, Any]] = []

    def restart(self, step: int) -> None:
        """Keeps the lines up to a resumed step."""

        def cut() -> list[dict[str, Any]]:
            kept = [entry for entry in read_lines(self._file) if 0 < entry.get("step", 0) <= step]
            replace_lines(self._file, kept)
            return kept

        self.entries[:] = self._ranks.on_first("starting the log", cut)

    def add(self, step: int, metrics: Mapping[str, float], *, is_kept: bool = True) -> dict[str, float]:
        entry = {name: int(value) if name.endswith(_COUNTS) else value for name, value in metrics.items()}
        self.entries.append({"step": step} | entry)
        if is_kept:
            self._ranks.on_first("writing the log", lambda: append_lines(self._file, self.entries[-1:]))
        if self._ranks.is_first:
            names = [
                name for name in _HEADLINES + _OF_THE_DISK * bool(entry.get("disk_rows")) if name in entry
            ]
            print(
                f"step {step}",
                *(f"{name} {_shown(entry[name])}" for name in names),
                sep="  ",
                file=sys.stderr,
            )
        return entry


def _shown(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4f}"


@contextmanager
def predictions_file(path: Path, ranks: Ranks) -> Iterator[Callable[[torch.Tensor], None]]:
    """Gives a function that adds probabilities. A failure leaves an earlier file as it was."""
    if not ranks.is_first:
        yield lambda _: None
        return
    rows = 0

    def add(probabilities: torch.Tensor) -> None:
        nonlocal rows
        file.writelines(f"{row},{value:.7g}\n" for row, value in enumerate(probabilities.tolist(), rows + 1))
        rows += len(probabilities)

    with replacing(prepare_output(path)) as file:
        file.write("row,prediction\n")
        yield add
