"""The training and evaluation rows that a command's options name."""

import glob
import os

from burnish import data
from burnish.configs import ScriptArguments
from burnish.data.rows import Row, RowError, Rows, blame, is_stream, numbered, required_cell
from burnish.data.storage import Stream, View
from burnish.errors import BurnishError


def load_splits(script: ScriptArguments, evaluates: bool) -> tuple[Rows, Rows | None]:
    """The second is None unless the run evaluates or names a dataset for it."""
    if not script.dataset_name:
        raise BurnishError("Give the data as --dataset_name: a hub id, a folder or a file.")
    train_rows = _load(script, script.dataset_name, script.dataset_train_split)
    if not evaluates and not script.eval_dataset_name:
        return train_rows, None
    split = script.dataset_test_split
    if script.eval_dataset_name and _names_files(script.eval_dataset_name):
        split = split.replace("test", "train")  # The one split of plain files.
    return train_rows, _load(script, script.eval_dataset_name or script.dataset_name, split)


def _names_files(name: str) -> bool:
    path = os.path.expanduser(name)
    return any(map(os.path.isfile, [path, *glob.glob(path, recursive=True)]))


def _load(script: ScriptArguments, name: str, split: str) -> Rows:
    rows = data.load_dataset(name, script.dataset_config, split, script.dataset_streaming)
    rows = data.map_columns(rows, script.dataset_columns or {}, script.dataset_prompt_format)
    return _with_short_prompts(rows, script.dataset_prompt_words) if script.dataset_prompt_words else rows


def _with_short_prompts(rows: Rows, words: int) -> Rows:
    def shortened(index: int, row: Row) -> Row:
        with blame(index):
            prompt = required_cell(row, "prompt")
            if not isinstance(prompt, str):
                raise RowError("has a prompt that is not plain text, which dataset_prompt_words needs.")
        return {**row, "prompt": " ".join(prompt.split()[:words])}

    if is_stream(rows):
        return Stream(lambda: (shortened(index, row) for index, row in numbered(rows)))
    return View(range(len(rows)), lambda index: shortened(index, rows[index]))
