"""Loads the training and evaluation splits that a command's options name."""

import glob
import os
import re
from typing import TypeGuard

from burnish import data
from burnish.configs import ScriptArguments
from burnish.configs.scripts import DatasetMixtureConfig
from burnish.data.cells import as_text
from burnish.data.columns import map_rows
from burnish.data.rows import Row, RowError, Rows, locate_row_errors, required_cell
from burnish.data.sources import pick_split
from burnish.errors import BurnishError


def load_splits(script: ScriptArguments, evaluates: bool) -> tuple[Rows, Rows | None]:
    """Returns the training rows, and the evaluation rows if the run evaluates or names a dataset for it."""
    train_rows = _load(script, None, script.dataset_train_split)
    if not evaluates and not script.eval_dataset_name:
        return train_rows, None
    return train_rows, _load_held_out(script, script.eval_dataset_name)


def load_test_split(script: ScriptArguments) -> Rows:
    """Returns the rows that training would evaluate on, or all of dataset_name if that is a plain file."""
    alone = None if _is_mixture(script) else script.dataset_name
    return _load_held_out(script, script.eval_dataset_name or alone)


def _load_held_out(script: ScriptArguments, name: str | None) -> Rows:
    split = script.dataset_test_split
    if name and _names_files(name):
        split = re.sub(r"(^|\+)\w+", r"\1train", split)  # Plain files have only a train split.
    return _load(script, name, split)


def _is_mixture(script: object) -> TypeGuard[DatasetMixtureConfig]:
    return isinstance(script, DatasetMixtureConfig) and bool(script.datasets)


def _names_files(name: str) -> bool:
    path = os.path.expanduser(name)
    return any(map(os.path.isfile, [path, *glob.glob(path, recursive=True)]))


def _load(script: ScriptArguments, name: str | None, split: str) -> Rows:
    """Loads a split of the dataset `name`, or of the training dataset or mixture if `name` is None."""
    if not name and _is_mixture(script):
        from burnish.data.mixtures import get_dataset  # This imports `datasets`.

        rows = pick_split(get_dataset(script), split, "The mixture")
    elif name := name or script.dataset_name:
        rows = data.load_dataset(name, script.dataset_config, split, script.dataset_streaming)
    else:
        raise BurnishError("Give the data as --dataset_name: a hub id, a folder or a file.")
    rows = data.map_columns(rows, script.dataset_columns or {}, script.dataset_prompt_format)
    return _with_short_prompts(rows, script.dataset_prompt_words) if script.dataset_prompt_words else rows


def _with_short_prompts(rows: Rows, words: int) -> Rows:
    def shortened(index: int, row: Row) -> Row:
        with locate_row_errors(index):
            prompt = as_text(required_cell(row, "prompt"))
            if not isinstance(prompt, str):
                raise RowError("has a prompt that is not plain text, which dataset_prompt_words needs.")
        return {**row, "prompt": " ".join(prompt.split()[:words])}

    return map_rows(rows, shortened, ("dataset_prompt_words", words))
