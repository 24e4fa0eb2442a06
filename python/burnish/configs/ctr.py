"""The options of a sparse table, and of the click models that train on one."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

import os
from dataclasses import dataclass
from typing import Any, Literal

from burnish.configs.base import Options
from burnish.configs.declare import declarations, engine, option
from burnish.configs.training import TrainingConfig
from burnish.configs.values import as_switch, parse_bytes, timeout_problems

Format = Literal["csv", "tsv", "parquet", "criteo", "slot_counts", "slot_key", "key_slot"]
SHUFFLE_BUFFER_ROWS = 262144
_SIZES = ("device_memory", "host_memory")


def _as_in_training(name: str) -> Any:
    declared = declarations(TrainingConfig)[name]
    return option(declared.default, declared.help)


@dataclass
class TableConfig(Options):
    """Options of a sparse table, which are also the keywords of `SparseTable`."""

    pooling: str = engine("sum", "How a bag's vectors are pooled: sum or mean.", group="table")
    seed: int = engine(42, "Seeds new rows and weights, and the order of the examples.", group="table")
    initial_range: float = engine(
        0.01, "New vectors are drawn uniformly between minus and plus this value.", group="table"
    )

    sparse_optimizer: str = engine(
        "rowwise_adagrad",
        "FBGEMM's rowwise_adagrad, or Paddle's sgd, adagrad, std_adagrad, adam or shared_adam.",
        group="table",
    )
    sparse_learning_rate: float = engine(0.05, "The rows' learning rate.", group="table")
    first_order_learning_rate: float | None = engine(
        None,
        "The learning rate of first-order weights. Unset: the same, or 6 times it in a click model with "
        "rowwise_adagrad.",
        group="table",
    )
    gradient_reduction: str = engine(
        "sum",
        "How a key's gradients in one step combine: sum, as in PyTorch, or mean, as in Paddle.",
        group="table",
    )
    initial_g2sum: float = engine(3.0, "G0 in Paddle's Adagrad rules.", group="table")
    sparse_beta1: float = engine(0.9, "The Adam rules' decay of the mean gradient.", group="table")
    sparse_beta2: float = engine(0.999, "The Adam rules' decay of the mean squared gradient.", group="table")
    sparse_epsilon: float | None = engine(
        None,
        "The epsilon of the Adam rules and rowwise_adagrad. Unset: 1e-8; 1 in a click model with the latter.",
        group="table",
    )
    sparse_weight_decay: float = engine(
        0.0, "This fraction of a row is added to its gradient at each of its updates.", group="table"
    )
    weight_bound: float | None = engine(
        None, "Weights are clamped between minus and plus this value after each update.", group="table"
    )

    admission_threshold: float = engine(
        0.0, "The score at which a row gets its vector. Paddle's default is 10.", group="table"
    )
    nonclick_weight: float = engine(0.1, "What a show with no click adds to a row's score.", group="table")
    click_weight: float = engine(1.0, "What a click adds to a row's score.", group="table")
    show_click_decay: float = engine(0.98, "A shrink multiplies shows and clicks by this.", group="table")
    delete_threshold: float = engine(0.8, "A shrink deletes the rows with a lower score.", group="table")
    delete_after_unseen_days: int = engine(
        30, "A shrink also deletes the rows unseen for more shrinks than this.", group="table", cpp_type="int"
    )
    base_threshold: float = engine(
        0.0, "The lowest score of an exported row. Paddle's default is 1.5.", group="table"
    )
    delta_threshold: float = engine(
        0.0,
        "The score that a changed row must gain to be in a delta. Paddle's default is 0.25.",
        group="table",
    )
    export_unseen_days: int | None = engine(
        None,
        "A row unseen for more shrinks than this is not exported. Unset: no limit. Paddle's default is 16.",
        group="table",
        cpp_type="int",
    )
    cache_rate: float = engine(
        0.00055,
        "The fraction of rows, the most shown first, that a cache model may hold.",
        group="table",
        cpp_type="double",
    )

    pass_steps: int = engine(
        32, "The number of batches in a pass, whose rows are on the device together.", group="table"
    )
    device_memory: int | str | None = engine(
        None,
        "The maximum bytes of a pass's rows on a rank; a larger pass is split. Unset: a quarter of the "
        "device.",
        group="table",
    )
    host_memory: int | str | None = engine(
        None,
        "RAM for a rank's rows, such as 64MB. Unset: with a disk_path, half of the machine's; else all.",
        group="table",
    )
    disk_path: str | None = engine(
        None,
        "A folder for the rows that RAM has no room for. Unset: in a trainer with host_memory, output_dir.",
        group="table",
    )
    prefetch: bool = engine(
        True, "Read the next pass, and fetch its rows, while this one trains.", group="table"
    )
    use_fused_kernels: bool = engine(
        True, "False runs each operator's plain ATen definition in place of its fused kernel.", group="table"
    )

    def engine_options(self) -> dict[str, Any]:
        """Returns the options that the engine reads, as JSON values."""
        self._check()
        values = self._engine_values()
        values["disk_path"] = self.disk_path and os.path.expanduser(self.disk_path)
        return values | {name: parse_bytes(values[name]) for name in _SIZES if values[name] is not None}

    def _problems(self) -> list[str]:
        problems = []
        for name in _SIZES:
            try:
                parse_bytes(getattr(self, name) or 0)
            except ValueError as error:
                problems.append(f"{name} {error}.")
        return problems


@dataclass
class CTRConfig(TableConfig):
    """Options of a click model and its run, in addition to those of its table."""

    model: str = engine("deepfm", "lr, fm, dnn, deepfm or dcnv2.")
    model_name_or_path: list[str] | None = option(
        None,
        "A saved model to start from: an output_dir, a checkpoint, or a base export and then its deltas.",
    )
    output_dir: str = option(
        "trainer_output", "Folder for checkpoints, exports, predictions and metrics.jsonl."
    )

    dataset_name: str | None = option(
        None, "A file or a folder to train on, or `generated` for synthetic clicks."
    )
    eval_dataset_name: str | None = option(None, "One to evaluate on.")
    predict_dataset_name: str | None = option(
        None, "A dataset to predict. Each of its rows gets a line in predictions.csv."
    )
    id_columns: list[str] | None = option(
        None,
        "Its columns to repeat beside the predictions. They are not features, unless an option says so.",
    )
    predictions_format: Literal["csv", "parquet"] = option(
        "csv", "With parquet, the file is predictions.parquet."
    )
    save_embeddings: bool = option(False, "The command writes the table's rows to embeddings.parquet.")
    embeddings_dataset_name: str | None = option(
        None, "The data in which that file finds each key's category. Unset: the training data."
    )
    dataset_format: Format | None = option(
        None, "csv, tsv, parquet, criteo, slot_counts, slot_key or key_slot. Unset: as the first file shows."
    )
    label_column: str | None = option(
        None, "The column or slot of 0s and 1s. Unset: label or click, or in slot text the first slot."
    )
    numeric_columns: list[str] | None = option(
        None, "Columns that are numbers. A column of decimals need not be named."
    )
    list_columns: list[str] | None = option(None, "Columns with several categories in a cell.")
    list_separator: str = option("|", "What separates those.")
    category_columns: list[str] | None = option(
        None, "The other columns to use, all as categories. Unset: all that are left."
    )
    ignored_columns: list[str] | None = option(None, "Columns to leave out.")
    column_names: list[str] | None = option(
        None, "The slots of slot_counts text, in their order on a line. Unset: 0, 1, 2 and so on."
    )
    done_file: str | None = option(None, "Read only the folders that have a file of this name.")

    embedding_dim: int = option(16, "The width of a category's vector.")
    slot_widths: dict[str, int] | None = option(None, "Other widths for some columns, as in user=32 hour=4.")
    hidden_sizes: list[int] = engine([128, 64], "The network's layers.")
    cross_layers: int = engine(2, "dcnv2's cross layers.")
    learning_rate: float = engine(1e-3, "AdamW's learning rate, for the dense weights.")
    weight_decay: float = engine(0.0, "AdamW's decoupled decay.")

    per_device_train_batch_size: int = engine(256, "Examples in a step, on each rank.")
    per_device_eval_batch_size: int | None = engine(
        None, "Examples in a batch of evaluation or prediction. Unset: as in training."
    )
    num_train_epochs: int = engine(1, "Passes over the training rows.")
    max_steps: int = engine(-1, "If positive, the number of steps, in place of num_train_epochs.")
    shuffle_rows: int | None = engine(
        None,
        "Shuffle only this many rows at a time; 0 keeps their order. Unset: all, through a temporary file.",
    )

    logging_steps: int = engine(100, "Steps between logs; 0 logs only the end.")
    eval_steps: int = engine(0, "Steps between evaluations, if not 0. The command also evaluates at the end.")
    load_best_model_at_end: bool = option(
        False, "Save each step that evaluates best so far, and end with the best one's weights."
    )
    metric_for_best_model: str = option(
        "logloss", "The metric that picks the best checkpoint: logloss or auc."
    )
    greater_is_better: bool | None = option(
        None, "Whether a higher value of that metric is better. Unset: true for auc."
    )
    save_steps: int = engine(10000, "Steps between checkpoints, if not 0.")
    save_strategy: Literal["steps", "no"] = option(
        "steps",
        "With steps, the run also saves at the end. With no, it saves only on a stop signal or a data error.",
    )
    save_total_limit: int | None = option(2, "Keep only this many checkpoints. Unset: all.")
    shrink_steps: int = engine(
        0, "Steps between shrinks, if not 0. The end of a day's folder also causes one."
    )
    export_steps: int = engine(
        0, "Steps between exports, if not 0. Each shrink is followed by a base export."
    )
    save_cache_model: bool = option(False, "Export the hottest rows at the end.")
    resume_from_checkpoint: Literal[True, False] | str | None = option(
        None, "A checkpoint's folder to resume from, or true for the newest valid one in output_dir, if any."
    )
    allow_dataset_change: bool = option(
        False, "Resume at the checkpoint's position in the data even if the rows differ."
    )
    overwrite_output_dir: bool = option(
        False, "Move the run that output_dir holds to its previous-runs folder, and start afresh."
    )
    report_to: list[str] | str | None = _as_in_training("report_to")
    run_name: str | None = _as_in_training("run_name")
    project: str = _as_in_training("project")
    trackio_space_id: str | None = _as_in_training("trackio_space_id")
    trackio_bucket_id: str | None = _as_in_training("trackio_bucket_id")
    trackio_static_space_id: Literal[False] | str | None = _as_in_training("trackio_static_space_id")
    use_cpu: bool = option(False, "Train on the CPU even where there is a GPU.")
    ddp_timeout: int = option(1800, "Seconds that a rank waits for the others.")

    def engine_options(self) -> dict[str, Any]:
        options = super().engine_options() | ({"save_steps": 0} if self.save_strategy == "no" else {})
        if self.shuffle_rows is None:
            options["shuffle_rows"] = SHUFFLE_BUFFER_ROWS
        if self.sparse_optimizer == "rowwise_adagrad":
            # With a tiny epsilon, a key's first example moves all its weights by the whole rate, and the
            # products of many slots' vectors then swamp the logit.
            usual = {"sparse_epsilon": 1.0, "first_order_learning_rate": 6 * self.sparse_learning_rate}
            options |= {name: value for name, value in usual.items() if options[name] is None}
        return options

    def _normalize(self) -> None:
        self.resume_from_checkpoint = as_switch(self.resume_from_checkpoint)
        if as_switch(self.save_strategy) is False:  # YAML reads `no` as false.
            self.save_strategy = "no"
        trackers = self.report_to if isinstance(self.report_to, list | tuple) else [self.report_to]
        self.report_to = [tracker for tracker in trackers if tracker and tracker != "none"]

    def _problems(self) -> list[str]:
        problems = super()._problems() + timeout_problems(self.ddp_timeout)
        if self.load_best_model_at_end and self.eval_steps < 1:
            problems.append("load_best_model_at_end chooses among evaluations, so it needs eval_steps.")
        if self.metric_for_best_model.removeprefix("eval_") not in ("logloss", "loss", "auc"):
            problems.append(
                f"metric_for_best_model must be logloss or auc, but is {self.metric_for_best_model!r}."
            )
        ids = self.id_columns or []
        if taken := [name for name in ids if name in ("row", "prediction") or ids.count(name) > 1]:
            problems.append(f"id_columns would give the predictions two columns called {taken[0]!r}.")
        if not self.list_separator:
            problems.append("list_separator is empty.")
        if self.save_total_limit is not None and self.save_total_limit < 1:
            problems.append(f"save_total_limit must be at least 1, but is {self.save_total_limit}.")
        for name, width in {"embedding_dim": self.embedding_dim, **(self.slot_widths or {})}.items():
            if type(width) is not int or width < 1:
                problems.append(f"A width must be a whole number from 1 up, but {name} is {width!r}.")
        return problems
