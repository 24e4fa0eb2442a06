"""The trainer of click models. It opens the data and manages output_dir, and the engine trains."""

import dataclasses
import json
import os
import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from burnish import _engine, _sparse
from burnish.configs.ctr import SHUFFLE_BUFFER_ROWS, CTRConfig
from burnish.errors import BurnishError, Stopped
from burnish.logs.files import prepare_output, read_lines, replace_lines
from burnish.logs.progress import task
from burnish.notices import notice
from burnish.ranks.collectives import init_distributed
from burnish.runs.archive import archive_files, archive_run, finish_moving
from burnish.runs.checkpoints import CheckpointRotation
from burnish.runs.contents import checkpoints_in, is_inside, matching
from burnish.runs.folder import Resume, open_output_dir
from burnish.runs.signals import StopSignals, defer_signals
from burnish.sparse.best import BEST_STEP, BestMetric, saved_model
from burnish.sparse.embeddings import TEXT_FORMATS, write_embeddings
from burnish.sparse.logger import ClickLogger
from burnish.sparse.predictions import prediction_writer
from burnish.sparse.record import FILE, ModelRecord
from burnish.sparse.schema import Schema
from burnish.sparse.sources import GENERATED, ClickDataset, Purpose, is_generated
from burnish.sparse.table import Folder, SparseTable
from burnish.sparse.training_data import TrainingData

_OUTPUTS = ("predictions.csv", "predictions.parquet", "embeddings.parquet")


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class CTRTrainer:
    """Trains a click model. `model` is a kind, such as deepfm, or a saved model's folder.

    A dataset is a path or rows in memory. Each argument that is left out is taken from `args`.
    """

    def __init__(
        self,
        model: Folder | None = None,
        args: CTRConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
    ) -> None:
        args = dataclasses.replace(args or CTRConfig())
        if model in ("lr", "fm", "dnn", "deepfm", "dcnv2"):
            args.model = str(model)
        elif model is not None:
            args.model_name_or_path = [os.fspath(model)]
        self._unloaded = [saved_model(Path(name).expanduser()) for name in args.model_name_or_path or ()]
        self._bases = [folder.resolve() for folder in self._unloaded]  # These are never deleted.
        saved = ModelRecord.read(self._unloaded[-1]) if self._unloaded else None
        self.args = saved.with_saved_architecture(args, self._unloaded[-1]) if saved else args
        self._saved_dataset_name = saved.options.get("dataset_name") if saved else None
        self._folder = Path(self.args.output_dir).expanduser()
        self._ranks = init_distributed(use_cpu=self.args.use_cpu, timeout=self.args.ddp_timeout)
        self.state = SimpleNamespace(global_step=0, log_history=[], best_model_checkpoint=None)
        self._logger = ClickLogger(self.args, self._ranks, self.state.log_history)
        self._data: TrainingData | None = None  # This is set during training.
        self._rotation: CheckpointRotation | None = None  # This is set once a run has begun.
        self._archive: Path | None = None  # The latest copy of a replaced output is in this folder.

        train_dataset = self.args.dataset_name if train_dataset is None else train_dataset
        eval_dataset = self.args.eval_dataset_name if eval_dataset is None else eval_dataset
        if eval_dataset is None and is_generated(train_dataset):
            eval_dataset = GENERATED
        with self._ranks.propagate_errors(), task("Opening the data"):
            self._ranks.run_on_all("opening the data", lambda: self._open(saved, train_dataset, eval_dataset))
            self._engine = self._new_engine()

    @property
    def table(self) -> SparseTable:
        """The model's table. Its slots are the `categories`."""
        with self._ranks.propagate_errors():
            return SparseTable.from_engine(self._loaded().table)

    @property
    def categories(self) -> list[str]:
        return list(self._record.schema.widths)

    @property
    def evaluates(self) -> bool:
        return self._eval is not None

    def is_world_process_zero(self) -> bool:
        return self._ranks.is_main_process

    def parameters(self) -> dict[str, torch.Tensor]:
        """The dense weights, which change as it trains."""
        with self._ranks.propagate_errors():
            return self._loaded().parameters()

    def train(self, resume_from_checkpoint: Resume = None) -> TrainOutput:
        """Trains. `resume_from_checkpoint` is a checkpoint, True for the newest, or None for the config's."""
        if self._train is None:
            raise BurnishError("There is nothing to train on. Give a dataset_name.")
        resume = (
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        overwrite = self.args.overwrite_output_dir or self._rotation is not None
        with self._ranks.propagate_errors(), ExitStack() as held:
            checkpoint = held.enter_context(
                open_output_dir(self._folder, self._ranks, resume, overwrite=overwrite)
            )
            data = self._start(self._train, checkpoint)
            held.callback(self._close_data)
            first_step, first_examples = self._engine.step, self._engine.totals()["examples"]
            started = time.monotonic()
            signals = StopSignals()
            with signals.handling():
                finished = self._engine.train(data.reader, self._observer(signals))
                seconds = time.monotonic() - started
                self.state.global_step = step = self._engine.step
                metrics = self._engine.totals() | {"train_runtime": seconds}
                if finished:
                    metrics |= self._finish(first_step)
            if not finished:
                raise Stopped(signals.received or signal.SIGTERM, step, self._folder / f"checkpoint-{step}")
            metrics |= self._engine.table.report()
            metrics["examples_per_second"] = (metrics["examples"] - first_examples) / seconds
            logged = self._log(metrics)
            self._logger.end_run()
            return TrainOutput(step, metrics["train_loss"], logged)

    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        """Returns `eval_auc`, `eval_logloss` and the table's statistics. It creates no rows in the table."""
        with self._ranks.propagate_errors():
            source = self._eval if eval_dataset is None else self._source(eval_dataset, "evaluate")
            if source is None:
                raise BurnishError("There is nothing to evaluate on. Give an eval_dataset_name.")
            with source.showing_progress("Evaluating"):
                scores = self._loaded().evaluate(source.reader(self._record.schema, self._ranks))
            metrics = {f"eval_{name}": value for name, value in scores.items()} | self._engine.table.report()
            return self._log(metrics)

    def predict(self, dataset: Any) -> torch.Tensor:
        """Returns each row's probability of a click, in order. The rows need no label."""
        pieces: list[torch.Tensor] = []
        with self._ranks.propagate_errors():
            self._predict(self._source(dataset, "predict"), pieces.append)
        return torch.cat(pieces)

    def write_predictions(self, dataset: Any, file: Folder) -> None:
        """Writes the predictions and `id_columns` as they come, in CSV unless the file is named .parquet."""
        with self._ranks.propagate_errors(), ExitStack() as held:
            source, ids = self._source_to_predict(dataset), self.args.id_columns or []
            writer = None
            if self._ranks.is_main_process:
                writer = held.enter_context(prediction_writer(self._prepare_output(file), ids))
                if ids:
                    source.send_ids(ids, writer.add_ids)
            self._predict(source, writer.add if writer else lambda _: None)

    def write_embeddings(self, file: Folder, dataset: Any = None) -> None:
        """Writes the table's rows to a Parquet file.

        The table has only keys, so their categories are read from `dataset`, or else from the training data.
        """
        with self._ranks.propagate_errors():
            dataset = self.args.embeddings_dataset_name if dataset is None else dataset
            source = self._train if dataset is None else self._source(dataset, "train")
            if (
                not source
                and (name := self._saved_dataset_name)
                and (is_generated(name) or Path(name).expanduser().exists())
            ):
                source = self._source(name, "train")
            if dataset is None and source and source.is_endless:
                raise BurnishError(
                    "The training data is a stream that may never end. Give write_embeddings a dataset."
                )
            if not source and self._record.text_format in TEXT_FORMATS and any(self._record.schema.widths):
                lack = f"{name} is not there" if (name := self._saved_dataset_name) else "it was not a file"
                raise BurnishError(
                    f"The embeddings get their categories from the training data, but {lack}. Give that "
                    "data as embeddings_dataset_name."
                )
            path = Path(self._ranks.run_on_main("writing", lambda: str(self._prepare_output(file))))
            with task("Writing the embeddings"):
                write_embeddings(path, self.table, self._record, source, self._ranks)

    def save_model(self, output_dir: Folder | None = None) -> Path:
        """Writes a checkpoint in the folder, which can then be a `model_name_or_path`.

        Returns the checkpoint.
        """
        folder = self._folder if output_dir is None else Path(output_dir).expanduser()
        with self._ranks.propagate_errors(), defer_signals(folder):
            checkpoint = folder / f"checkpoint-{self._loaded().step}"
            if self._rotation and folder.resolve() == self._folder.resolve():
                self._save()
            elif any(self._ranks.all_gather(bool(checkpoints_in(folder)), "saving the model")):
                raise BurnishError(f"{folder} holds another model's checkpoints. Name a new folder.")
            else:
                self._write("checkpoint", checkpoint)
        return checkpoint

    def _predict(self, source: ClickDataset, take: Callable[[torch.Tensor], None]) -> None:
        with source.showing_progress("Predicting"):
            self._loaded().predict(source.reader(self._record.schema, self._ranks), take)

    def _load(self, folder: Path, *, resumes: bool) -> None:
        with task(f"Loading {folder}"):
            self._engine.load(folder, resumes=resumes)

    def _write(self, kind: str, folder: Path, obsolete: Sequence[Path] = ()) -> None:
        with task(f"Saving {folder.name}"):
            self._engine.save(kind, folder, list(obsolete), self._current_record().texts())

    def _prepare_output(self, file: Folder) -> Path:
        """Archives a file in output_dir that will be replaced. It is copied, since it may be the input."""
        path = prepare_output(Path(file))
        if path.exists() and path.parent.resolve() == self._folder.resolve():
            finish_moving(self._folder)
            into = self._archive if self._archive and not (self._archive / path.name).exists() else None
            what = f"the earlier {path.name}"
            self._archive = archive_files(self._folder, [], what, copied=[path], into=into)
        return path

    def _open(self, saved: ModelRecord | None, train_dataset: Any, eval_dataset: Any) -> None:
        text_format = saved.text_format if saved else None
        self._train = (
            None if train_dataset is None else ClickDataset(train_dataset, "train", self.args, text_format)
        )
        if saved:
            schema = dataclasses.replace(saved.schema, label=self.args.label_column or saved.schema.label)
        elif self._train:
            schema, text_format = Schema.of(self._train.summarize(), self.args), self._train.text_format
        else:
            raise BurnishError(
                "Give a dataset_name to train on, or a saved model as model_name_or_path. "
                f"With no data at hand, try: burnish ctr --dataset_name {GENERATED}"
            )
        self._record = ModelRecord.of(schema, text_format, self.args)
        if self._train:
            self._train.check(schema)
            if saved and not self.args.resume_from_checkpoint:
                saved.warn_about_table_options(self.args)
        self._eval = None if eval_dataset is None else self._source(eval_dataset, "evaluate")
        if self.args.predict_dataset_name:
            self._source_to_predict(self.args.predict_dataset_name)
        if self.args.embeddings_dataset_name:
            self._source(self.args.embeddings_dataset_name, "train")
        if self._train and self.args.eval_steps and not self._eval:
            raise BurnishError("eval_steps is set, but there is no eval_dataset_name.")

    def _source(self, data: Any, purpose: Purpose) -> ClickDataset:
        source = ClickDataset(data, purpose, self.args, self._record.text_format)
        source.check(self._record.schema)
        return source

    def _source_to_predict(self, data: Any) -> ClickDataset:
        source = self._source(data, "predict")
        source.check_ids(self.args.id_columns or [], self._record.schema)
        return source

    def _new_engine(self) -> _sparse.ClickTrainer:
        schema, options = self._record.schema, self.args.engine_options()
        options |= {"widths": list(schema.widths.values()), "numerics": sum(schema.numeric.values())}
        self._ranks.require_same({name: options[name] for name in options if name != "disk_path"})
        if self.args.host_memory is not None and self.args.disk_path is None and _sparse.has_disk_tier():
            options["disk_path"] = str(self._folder)
        device = "cpu" if self.args.use_cpu else _engine.best_device()
        return _sparse.ClickTrainer(json.dumps(options), device, self._ranks.world)

    def _loaded(self) -> _sparse.ClickTrainer:
        """Returns the engine, loading a saved model on first use so that resuming does not load two."""
        for folder in self._unloaded:
            self._load(folder, resumes=False)
        self._unloaded = []
        return self._engine

    def _start(self, source: ClickDataset, checkpoint: Path | None) -> TrainingData:
        """Begins a run. Nothing in output_dir is moved until the data and the model have been read."""
        with source.showing_progress("Reading the data"):
            record, data = self._ranks.run_on_all("reading the data", lambda: self._read(source, checkpoint))
        before, self._record = self._record.schema, record
        if (list(before.widths), before.numeric) != (list(record.schema.widths), record.schema.numeric):
            self._engine = self._new_engine()
        if checkpoint:
            self._load(checkpoint, resumes=True)
            self._unloaded = []
        else:
            self._loaded().rewind()
        history = self._ranks.run_on_main("opening output_dir", lambda: self._make_room(checkpoint))
        self.state.log_history[:], self._data = history, data
        self._rotation = CheckpointRotation(self._folder, self.args.save_total_limit)
        self.state.global_step, self.state.best_model_checkpoint = self._engine.step, None
        self._logger.begin_run(self._folder, record.options, self._engine.step)
        return data

    def _read(self, source: ClickDataset, checkpoint: Path | None) -> tuple[ModelRecord, TrainingData]:
        """Opens the training data. Raises if the checkpoint belongs to another run or to other data."""
        schema, shuffle_rows = self._record.schema, self.args.shuffle_rows
        earlier = ModelRecord.read(checkpoint) if checkpoint else None
        if earlier:  # The checkpoint fixes the column types and the order, unless the options set them.
            if not self._bases:
                summary = source.summarize(earlier.schema.needed(labelled=True), [*earlier.schema.numeric])
                schema = Schema.of(summary, self.args)
            schema = dataclasses.replace(schema, null_values=earlier.schema.null_values)
        is_windowed = (
            earlier.options["shuffle_rows"] is not None if earlier else not source.can_be_shuffled_whole
        )
        if shuffle_rows is None and is_windowed:
            shuffle_rows = SHUFFLE_BUFFER_ROWS
        record = ModelRecord.of(
            schema, self._record.text_format, dataclasses.replace(self.args, shuffle_rows=shuffle_rows)
        )
        if earlier and checkpoint:
            record.check_resuming(earlier, checkpoint)
        data = TrainingData(source, schema, self.args.seed if shuffle_rows is None else None, self._ranks)
        if (
            earlier
            and not earlier.was_trained_on(data, self.args.dataset_name)
            and not self.args.allow_dataset_change
        ):
            raise BurnishError(
                f"{checkpoint} was trained on different rows than the dataset now has. Give it the same "
                "data, or set allow_dataset_change to continue at the same position in this data. To train "
                "on all of this data, give the checkpoint as model_name_or_path instead."
            )
        return record, data

    def _make_room(self, checkpoint: Path | None) -> list[dict[str, Any]]:
        """Archives what this run would replace, and returns the log entries that it continues from."""
        resumes_in_place = checkpoint is not None and is_inside(checkpoint, self._folder)
        exports = [file.parent for file in self._folder.glob(f"exports/*-[0-9]*/{FILE}")]
        also = [*exports, *matching(self._folder, _OUTPUTS)]
        if resumes_in_place:
            also = [
                path
                for path in exports
                if path.name.startswith("best") or int(re.findall(r"\d+", path.name)[0]) > self._engine.step
            ]
        archive_run(self._folder, checkpoint, also=also)
        file, step = self._folder / "metrics.jsonl", self._engine.step if checkpoints_in(self._folder) else 0
        history = [entry for entry in read_lines(file) if 0 < entry.get("step", 0) <= step]
        replace_lines(file, history)
        return history

    def _log(self, metrics: Mapping[str, float]) -> dict[str, float]:
        # The engine's step is an earlier one once it has loaded the best model.
        return self._logger.log(max(self._engine.step, self.state.global_step), metrics)

    def _evaluate_in_run(self) -> None:
        """With load_best_model_at_end, this saves the model if it is the best so far."""
        metrics, step = self.evaluate(), self._engine.step
        if self.args.load_best_model_at_end:
            metric = BestMetric(self.args)
            score = {metric.key: metrics[metric.name]}
            history = [*self.state.log_history, score | {"step": step}]
            if metric.best_step(history, {*self._saved_steps(), step}) == step:
                self._log(score)  # This comes first, because a resume does not evaluate its step again.
                self._save()

    def _saved_steps(self) -> list[int]:
        return list(self._ranks.run_on_main("saving", lambda: list(checkpoints_in(self._folder))))

    def _best_checkpoint(self) -> Path | None:
        if not self.args.load_best_model_at_end:
            return None
        step = BestMetric(self.args).best_step(self.state.log_history, self._saved_steps())
        return self._folder / f"checkpoint-{step}" if step else None

    def _observer(self, signals: StopSignals) -> _sparse.ClickObserver:
        last = time.monotonic(), self._engine.totals()["examples"]

        def log(metrics: dict[str, float]) -> None:
            nonlocal last
            then, before = last
            last = time.monotonic(), metrics["examples"]
            self.state.global_step = self._engine.step
            self._log(metrics | {"examples_per_second": (last[1] - before) / (last[0] - then)})

        observer = _sparse.ClickObserver()
        observer.wants_stop = lambda: signals.received is not None
        observer.log, observer.evaluate = log, self._evaluate_in_run
        observer.save, observer.export_rows = self._save, self._export
        return observer

    def _finish(self, first_step: int) -> dict[str, float]:
        """Saves, and loads the best model if that is wanted. Returns its step, for the log."""
        if self._engine.step == first_step:
            notice(
                f"the run had already ended at step {first_step}, so nothing was trained. For new data, give "
                "its folder as model_name_or_path, and another output_dir"
            )
        else:
            if self.args.load_best_model_at_end and self._engine.step % self.args.eval_steps:
                self._evaluate_in_run()
            if self.args.save_strategy != "no":
                self._save()
        if best := self._best_checkpoint():
            self._load_best(best)
        elif self.args.load_best_model_at_end:
            notice(
                "no saved step has a value of metric_for_best_model, so the run ends with its last weights"
            )
        if self.args.save_cache_model:
            self._export("cache")
        return {BEST_STEP: self._engine.step} if best else {}

    def _load_best(self, checkpoint: Path) -> None:
        self.state.best_model_checkpoint = str(checkpoint)
        if checkpoint.name != f"checkpoint-{self._engine.step}":
            self._load(checkpoint, resumes=True)
        notice(f"the run ends with the weights of {checkpoint}, which evaluated best")
        if self.args.export_steps:
            self._export("base", "best")

    def _save(self) -> None:
        rotation = self._rotation
        assert rotation
        checkpoint = rotation.path(self._engine.step)
        kept = [*self._bases, *filter(None, [self._best_checkpoint()])]
        obsolete = self._ranks.run_on_main("saving", lambda: rotation.add(checkpoint, keep=kept))
        self._write("checkpoint", checkpoint, obsolete)

    def _current_record(self) -> ModelRecord:
        fingerprint = self._data.fingerprint if self._data else self._record.fingerprint
        return dataclasses.replace(self._record, fingerprint=fingerprint)

    def _close_data(self) -> None:
        """Releases the training data, which frees its temporary file."""
        self._record, self._data = self._current_record(), None

    def _export(self, kind: str, name: str | None = None) -> None:
        self._write(kind, self._folder / "exports" / f"{name or kind}-{self._engine.step}")
