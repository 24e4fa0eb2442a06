"""Finds a dataset by its name: a file, a glob, a folder or a hub id."""

import glob
import pickle
import re
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, chain, islice
from pathlib import Path

from burnish.data import folders
from burnish.data.cache_keys import files_key
from burnish.data.disk_cache import cache_folder, cached
from burnish.data.files import file_type
from burnish.data.readers import FILE_TYPES, READERS
from burnish.data.rows import Item, Row, Rows, is_from_arrow, is_stream
from burnish.data.storage import DiskList, LazyList, Stream
from burnish.errors import BurnishError
from burnish.logs.progress import counted, task
from burnish.notices import notice

# Burnish's readers handle a README config with only these keys. They detect `sep` and `field` themselves.
_PLAIN_CONFIG = {"data_files", "data_dir", "default", "description", "version", "sep", "delimiter", "field"}
CACHED_BYTES = 8 << 20  # Smaller files are parsed in a moment.
SLICED_SPLIT = re.compile(r"(\w+)\[(-?\d+%?)?:(-?\d+%?)?\]")


def load_dataset(name: str, config: str | None = None, split: str = "train", streaming: bool = False) -> Rows:
    """Returns the rows of one split, which may be sliced as in `train[:100]` or `train[90%:]`."""
    return _select(lambda split: _load(name, config, split, streaming), split)


def load_split(splits: Mapping[str, list[Path]], split: str, streaming: bool, name: object) -> Rows:
    """Like `load_dataset`, given the files of each split of the dataset `name`."""
    return _select(lambda split: _load_files(_named(splits, split, name), streaming), split)


def _load(name: str, config: str | None, split: str, streaming: bool) -> Rows:
    path = Path(name).expanduser()
    if path.is_dir():
        return _load_folder(path, config, split, streaming)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if files := [match for match in matches if not match.is_dir()]:
        return _load_files(_named({"train": files}, split, name), streaming)
    if file_type(path) in FILE_TYPES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise BurnishError(f"There is no file or folder {name} (the working directory is {Path.cwd()}).")
    return _load_with_datasets(name, config, split, streaming)


def pick_split(splits: Mapping[str, Rows], split: str, name: object) -> Rows:
    """Returns one of the loaded splits of the dataset `name`, or a slice of one."""
    return _select(lambda split: _named(splits, split, name), split)


def _select(load: Callable[[str], Rows], split: str) -> Rows:
    """Loads a split, a slice of one, or several that are joined as in `train+validation`."""
    if "+" in split:
        parts = [_select(load, part.strip()) for part in split.split("+")]
        from_arrow = any(map(is_from_arrow, parts))
        if any(map(is_stream, parts)):
            return Stream(lambda: chain.from_iterable(parts), from_arrow=from_arrow)
        starts = list(accumulate(map(len, parts), initial=0))
        return LazyList(
            range(starts[-1]),
            lambda at: parts[(part := bisect(starts, at) - 1)][at - starts[part]],
            from_arrow=from_arrow,
            origin=("join", *parts),
        )
    sliced = SLICED_SPLIT.fullmatch(split)
    return _slice(load(sliced[1]), sliced[2], sliced[3]) if sliced else load(split)


def _named(splits: Mapping[str, Item], split: str, name: object) -> Item:
    if split not in splits:
        raise BurnishError(
            f"{name} has no split {split!r}, only {', '.join(splits)}. Name one of those or a slice of it, "
            "such as train[90%:], or use a folder with files called train and test."
        )
    return splits[split]


def _slice(rows: Rows, start: str | None, stop: str | None) -> Rows:
    if is_stream(rows):
        if not all(bound is None or bound.isdigit() for bound in (start, stop)):
            raise BurnishError("A stream has no known length, so slice it by row numbers, as in train[:100].")
        return Stream(
            lambda: islice(rows, int(start or 0), int(stop) if stop else None), from_arrow=is_from_arrow(rows)
        )

    def position(bound: str | None) -> int | None:
        if bound is None:
            return None
        return round(int(bound[:-1]) * len(rows) / 100) if bound.endswith("%") else int(bound)

    kept = range(len(rows))[position(start) : position(stop)]
    return LazyList(kept, rows.__getitem__, from_arrow=is_from_arrow(rows), origin=("slice", kept, rows))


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
            yield from READERS[file_type(file)](file)

    if streaming:
        return Stream(rows)
    with task(f"Reading {files[0].name if len(files) == 1 else f'{len(files)} files'}") as reading:
        is_large = (
            all(map(Path.is_file, files)) and sum(each.stat().st_size for each in files) >= CACHED_BYTES
        )
        key = files_key(files) if is_large and cache_folder() else None
        stored = DiskList[bytes](
            cached(
                key,
                lambda: DiskList(map(pickle.dumps, counted(rows(), reading))).file,
                keeps=lambda: files_key(files) == key,  # A file may have been written while it was read.
            )
        )
    if not stored:
        raise BurnishError(f"There are no rows in {', '.join(map(str, files))}.")
    return LazyList(range(len(stored)), lambda index: pickle.loads(stored[index]), origin=("files", stored))


def _load_parquet(files: list[Path], streaming: bool) -> Rows:
    import datasets

    try:
        paths = [glob.escape(str(file.absolute())) for file in files]
        return datasets.load_dataset("parquet", data_files=paths, split="train", streaming=streaming)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise BurnishError(f"Cannot read {', '.join(map(str, files))}: {error.__cause__ or error}") from None


def _load_folder(folder: Path, config: str | None, split: str, streaming: bool) -> Rows:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        import datasets

        saved = datasets.load_from_disk(str(folder))
        return pick_split(saved if isinstance(saved, dict) else {"train": saved}, split, folder)
    configs = folders.read_configs(folder)
    if config is not None and config not in configs and (folder / config).is_dir():
        return _load_folder(folder / config, None, split, streaming)
    if not configs:
        if config not in (None, "default"):
            notice(f"The folder {folder} has no configurations, so {config!r} is not used.")
        config, splits = None, folders.splits_of_folder(folder)
    elif folders.choose_config(folder, configs, config).keys() <= _PLAIN_CONFIG:
        splits = folders.splits_of_config(folder, configs, config)
    else:
        return _load_with_datasets(str(folder), config, split, streaming)
    files = _named(splits, split, folder)
    if {file_type(file) for file in files} in ({other} for other in folders.OTHER_TYPES):
        return _load_with_datasets(str(folder), config, split, streaming)
    return _load_files(files, streaming)


def _load_with_datasets(name: str, config: str | None, split: str, streaming: bool) -> Rows:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split, streaming=streaming)
    except Exception as error:  # Its network, access and format errors share no type.
        raise BurnishError(f"Cannot load the dataset {name}: {explain_datasets_error(error)}") from error


def explain_datasets_error(error: Exception) -> str:
    """Turns an error from `datasets` into advice for the user."""
    reason = " ".join(str(error.__cause__ if "generating the dataset" in str(error) else error).split())
    if "gated" in reason:
        return "it is gated. Ask for access on its page on the hub, then run `hf auth login`."
    if isinstance(error, ValueError):
        return reason
    return (
        "it is not a file or a folder, and the hub did not provide it. Check the name and the network. "
        f"({reason})"
    )
