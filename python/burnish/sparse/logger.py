"""Sends a click model's metrics to the history, metrics.jsonl, the terminal and the trackers."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from burnish.configs.ctr import CTRConfig
from burnish.logs.files import append_lines, write_results
from burnish.ranks.collectives import Ranks
from burnish.runs.contents import is_user_file

_RUN_VERSION = 2  # This is the version of run.json whose keys `burnish report` reads.
_PRINTED = ("loss", "train_loss", "examples_per_second", "eval_auc", "eval_logloss", "table_rows")
_PRINTED_IF_BEST = ("best_eval_auc", "best_eval_logloss")
_PRINTED_WITH_DISK = ("ram_hit_rate", "disk_reads")
_COUNTS = ("rows", "reads", "bytes", "examples", "epoch")


class ClickLogger:
    """Nothing is written or sent to a tracker until a run has begun."""

    def __init__(self, args: CTRConfig, ranks: Ranks, history: list[dict[str, Any]]) -> None:
        self._args, self._ranks, self._history = args, ranks, history
        self._folder: Path | None = None
        self._trackers: list[Any] = []
        self._step = 0
        if args.report_to:
            from burnish.logs.trackers import make_trackers  # This takes a second to import.

            trackers = make_trackers(args.report_to)
            self._trackers = trackers if ranks.is_main_process else []

    def begin_run(self, folder: Path, options: Mapping[str, Any], step: int) -> None:
        def begin() -> None:
            record = {"version": _RUN_VERSION, "trainer": "ctr", "model_name": options["model"]}
            if not is_user_file(folder / "run.json"):
                write_results(folder / "run.json", record | {"options": options})
            # Weights & Biases may be set to watch a module, and the engine's weights are in none.
            self._call_trackers("on_train_begin", model=torch.nn.Module())

        self._folder, self._step = folder, step
        self._ranks.run_on_main("starting the log", begin)

    def log(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        values = {name: int(value) if name.endswith(_COUNTS) else value for name, value in metrics.items()}
        self._history.append(entry := {"step": step} | values)
        self._step = step

        def write() -> None:
            if self._folder:
                append_lines(self._folder / "metrics.jsonl", [entry])
                self._call_trackers("on_log", logs=dict(values))

        if self._folder:
            self._ranks.run_on_main("writing the log", write)
        if self._ranks.is_main_process:
            names = _PRINTED + _PRINTED_IF_BEST + (_PRINTED_WITH_DISK if values.get("disk_rows") else ())
            pairs = (f"{name} {_format_number(values[name])}" for name in names if name in values)
            print(f"step {step}", *pairs, sep="  ", file=sys.stderr)
        return values

    def end_run(self) -> None:
        self._ranks.run_on_main("ending the log", lambda: self._call_trackers("on_train_end"))

    def _call_trackers(self, event: str, model: Any = None, **details: Any) -> None:
        if self._trackers:
            from transformers import TrainerControl, TrainerState

            # The trackers read options of transformers' that a click model lacks.
            args = SimpleNamespace(
                **vars(self._args),
                hub_private_repo=None,
                to_dict=self._args.to_dict,
                to_json_string=self._args.to_json_string,
            )
            for tracker in self._trackers:
                getattr(tracker, event)(
                    args, TrainerState(global_step=self._step), TrainerControl(), model=model, **details
                )


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4f}"
