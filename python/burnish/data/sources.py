"""Finds a dataset by its name: a file, a glob, a folder or a hub id."""

import glob
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from burnish.data.files import READERS, file_type, read_file
from burnish.data.rows import Row, Rows, is_stream
from burnish.data.storage import Spool, Stream, View
from burnish.errors import BurnishError
from burnish.notices import notice

FILE_TYPES = (*READERS, ".parquet")
SLICED_SPLIT = re.compile(r"(\w+)\[(-?\d+%?)?:(-?\d+%?)?\]")


def load_dataset(name: str, config: str | None = None, split: str = "train", streaming: bool = False) -> Rows:
    """The rows of one split, which may be sliced as in `train[:100]` or `train[90%:]`."""
    if sliced := SLICED_SPLIT.fullmatch(split):
        return _slice(load_dataset(name, config, sliced[1], streaming), sliced[2], sliced[3])
    path = Path(name).expanduser()
    if path.is_dir():
        return _load_folder(path, config, split, streaming)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if files := [match for match in matches if not match.is_dir()]:
        _check_split(name, split, ["train"])
        return _load_files(files, streaming)
    if file_type(path) in FILE_TYPES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise BurnishError(f"There is no file or folder {name} (the working directory is {Path.cwd()}).")
    return _load_with_datasets(name, config, split, streaming)


def pick_split(splits: Mapping[str, Rows], split: str, name: object) -> Rows:
    """One of the splits of the dataset `name`, or a slice of one."""
    if sliced := SLICED_SPLIT.fullmatch(split):
        return _slice(pick_split(splits, sliced[1], name), sliced[2], sliced[3])
    _check_split(name, split, list(splits))
    return splits[split]


def _check_split(name: object, split: str, splits: list[str]) -> None:
    if split not in splits:
        raise BurnishError(
            f"{name} has no split {split!r}, only {', '.join(splits)}. Name one of those or a slice of it, "
            "such as train[90%:], or use a folder with files called train and test."
        )


def _slice(rows: Rows, start: str | None, stop: str | None) -> Rows:
    if is_stream(rows):
        if not all(bound is None or bound.isdigit() for bound in (start, stop)):
            raise BurnishError("A stream has no known length, so slice it by row numbers, as in train[:100].")
        return Stream(lambda: islice(rows, int(start or 0), int(stop) if stop else None))

    def position(bound: str | None) -> int | None:
        if bound is None:
            return None
        return round(int(bound[:-1]) * len(rows) / 100) if bound.endswith("%") else int(bound)

    return View(range(len(rows))[position(start) : position(stop)], rows.__getitem__)


def _load_files(files: list[Path], streaming: bool) -> Rows:
    if all(file_type(file) == ".parquet" for file in files):
        return _load_parquet(files, streaming)
    for file in files:
        if file_type(file) not in READERS:
            raise BurnishError(
                f"Cannot read {file}. A dataset is made of parquet files alone, or of files that end in "
                f"{', '.join(READERS)}, with or without .gz."
            )

    def rows() -> Iterator[Row]:
        for file in files:
            yield from read_file(file)

    if streaming:
        return Stream(rows)
    stored = Spool(rows())
    if not stored:
        raise BurnishError(f"There are no rows in {', '.join(map(str, files))}.")
    return View(range(len(stored)), stored.__getitem__)


def _load_parquet(files: list[Path], streaming: bool) -> Rows:
    import datasets

    try:
        paths = [glob.escape(str(file.absolute())) for file in files]
        return datasets.load_dataset("parquet", data_files=paths, split="train", streaming=streaming)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise BurnishError(f"Cannot read {', '.join(map(str, files))}: {error.__cause__ or error}") from None


def _load_folder(folder: Path, config: str | None, split: str, streaming: bool) -> Rows:
    import datasets

    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        saved = datasets.load_from_disk(str(folder))
        return pick_split(saved if isinstance(saved, dict) else {"train": saved}, split, folder)
    if config is not None:
        if (folder / config).is_dir():
            return _load_folder(folder / config, None, split, streaming)
        if (folder / "README.md").exists():
            return _load_with_datasets(str(folder), config, split, streaming)
        notice(f"The folder {folder} has no configurations, so {config!r} is not used.")
    base = str(folder.absolute())
    try:
        patterns = datasets.data_files.get_data_patterns(base)
    except FileNotFoundError:
        raise BurnishError(f"The folder {folder} has no data files.") from None
    _check_split(folder, split, [str(name) for name in patterns])
    found = datasets.data_files.DataFilesList.from_patterns(patterns[split], base_path=base)
    files = [Path(file) for file in found if file_type(Path(file)) in FILE_TYPES]
    # Beside tables, a text file is a licence or a note.
    files = [file for file in files if file_type(file) != ".txt"] or files
    return (
        _load_files(files, streaming) if files else _load_with_datasets(str(folder), None, split, streaming)
    )


def _load_with_datasets(name: str, config: str | None, split: str, streaming: bool) -> Rows:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split, streaming=streaming)
    except Exception as error:  # Its errors for the network, access and formats have no common base.
        raise BurnishError(f"Cannot load the dataset {name}: {advice(error)}") from error


def advice(error: Exception) -> str:
    """What to tell a user of an error that `datasets` raised."""
    reason = " ".join(str(error.__cause__ if "generating the dataset" in str(error) else error).split())
    if "gated" in reason:
        return "it is gated. Ask for access on its page on the hub, then run `hf auth login`."
    if isinstance(error, ValueError):
        return reason
    return f"it is no file or folder, and the hub did not give it. Check the name and the network. ({reason})"
