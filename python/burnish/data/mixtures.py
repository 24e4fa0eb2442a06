"""Mixes several datasets into one, as TRL's `get_dataset` does."""

import atexit
import glob
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import datasets
import pyarrow

from burnish.configs.scripts import DatasetConfig, DatasetMixtureConfig
from burnish.data.cells import TEXT_COLUMNS, as_text
from burnish.data.files import file_type
from burnish.data.folders import splits_by_pattern
from burnish.data.readers import FILE_TYPES
from burnish.data.rows import Row, Rows, batches
from burnish.data.sources import explain_datasets_error, load_dataset, load_split
from burnish.errors import BurnishError

# A resumed run, and every rank, must hold out the same rows.
_SPLIT_SEED = 42
_BATCH_ROWS = 1000
_FORMATS = ("json", "csv", "text", "parquet")


def get_dataset(mixture_config: DatasetMixtureConfig) -> Any:
    """Returns a `DatasetDict` with `train` and, given `test_split_size`, `test`. TRL's config works too."""
    names = (field.name for field in fields(DatasetMixtureConfig))
    mixture = DatasetMixtureConfig(**{name: getattr(mixture_config, name) for name in names})
    if not mixture.datasets:
        raise BurnishError("The mixture has no datasets: list some under `datasets`.")
    parts = [_load(entry, mixture.streaming) for entry in mixture.datasets]
    if mixture.datasets[0].fraction is not None:
        parts = _in_proportion(parts, [entry.fraction or 0.0 for entry in mixture.datasets])
    with _explain_errors("The mixture's datasets cannot be joined"):
        whole = datasets.concatenate_datasets(_with_same_types(parts))
    if mixture.test_split_size is None:
        return _decoded_exactly(datasets.DatasetDict(train=whole))
    size = mixture.test_split_size
    with _explain_errors(f"test_split_size={size} cannot be held out"):
        splits = whole.train_test_split(test_size=int(size) if size >= 1 else size, seed=_SPLIT_SEED)
    return _decoded_exactly(splits)


class _ExactJson(datasets.Json):  # type: ignore[misc]
    """Decodes JSON exactly. `datasets` uses pandas, which turns 0.3 into 0.30000000000000004."""

    def decode_example(self, example_data: Any, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def _decoded_exactly(splits: Any) -> Any:
    for split in splits.values():
        for name, feature in list((split.info.features or {}).items()):
            if feature == datasets.Json():
                split.info.features[name] = _ExactJson()
    return splits


def _load(entry: DatasetConfig, streaming: bool) -> Any:
    with _explain_errors(f"Cannot load the dataset {entry.path}"):
        part = _read(entry, streaming)
        if not isinstance(part, datasets.Dataset | datasets.IterableDataset):
            part = _as_dataset(part, entry.columns)
            part = part.to_iterable_dataset() if streaming else part
        return part if entry.columns is None else part.select_columns(entry.columns)


def _read(entry: DatasetConfig, streaming: bool) -> Rows:
    """Reads local files with Burnish's own readers, and everything else with `datasets`."""
    is_format = entry.path in _FORMATS and bool(entry.data_files or entry.data_dir)
    folder = Path("" if is_format else entry.path, entry.data_dir or "").expanduser()
    if not entry.data_files and (folder.exists() or glob.has_magic(entry.path)):
        return load_dataset(str(folder), entry.name, entry.split, streaming)
    if entry.data_files and folder.is_dir() and "://" not in str(entry.data_files):
        splits = splits_by_pattern(folder, entry.data_files)
        if all(file_type(file) in FILE_TYPES for files in splits.values() for file in files):
            return load_split(splits, entry.split, streaming, entry.path)
    where = {"data_dir": entry.data_dir, "data_files": entry.data_files, "split": entry.split}
    return datasets.load_dataset(entry.path, entry.name, **where, streaming=streaming)


def _as_dataset(rows: Rows, kept: Sequence[str] | None) -> Any:
    """Converts rows through a temporary Arrow file. A number in a column of text becomes text."""
    samples = list({_shape(row): row for row in rows}.values())
    names = dict.fromkeys(name for row in samples for name in row)
    # A missing column is left for `select_columns` to report.
    chosen = kept if kept and names.keys() >= set(kept) else list(names)
    texts = {name for row in samples for name in row if isinstance(row[name], str)}.union(TEXT_COLUMNS)

    def columns(some: list[Row]) -> dict[str, list[Any]]:
        values = {name: [row.get(name) for row in some] for name in chosen}
        return values | {name: list(map(as_text, values[name])) for name in texts.intersection(chosen)}

    features = datasets.Features({name: _feature(values) for name, values in columns(samples).items()})
    encoded = [name for name in features if features[name] == datasets.Json()]
    folder = tempfile.mkdtemp(prefix="burnish-mixture-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with datasets.arrow_writer.ArrowWriter(features=features, path=f"{folder}/rows.arrow") as writer:
        for some in batches(rows, _BATCH_ROWS):
            writer.write_batch(_encoded(columns(some), encoded))
        writer.finalize()
    return datasets.Dataset.from_file(f"{folder}/rows.arrow")


def _feature(values: list[Any]) -> Any:
    """Chooses a column's type. It is JSON if Arrow would change a value, as by merging tool arguments."""
    try:
        column = pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError):
        return datasets.Json()
    if pyarrow.types.is_nested(column.type) and list(map(_shape, column.to_pylist())) != list(
        map(_shape, values)
    ):
        return datasets.Json()
    return datasets.features.features.generate_from_arrow_type(column.type)


def _encoded(batch: dict[str, list[Any]], names: list[str]) -> dict[str, list[Any]]:
    return {**batch} | {
        name: [None if value is None else json.dumps(value, default=str) for value in batch[name]]
        for name in names
    }


def _with_same_types(parts: Sequence[Any]) -> list[Any]:
    """A column of lists or objects whose type differs between the datasets becomes JSON in all."""
    types: dict[str, list[Any]] = {}
    for part in parts:
        for name, feature in (part.features or {}).items():
            if feature != datasets.Value("null") and feature not in types.setdefault(name, []):
                types[name].append(feature)
    mixed = [
        name
        for name, found in types.items()
        if len(found) > 1 and all(isinstance(each, dict | datasets.List | datasets.Json) for each in found)
    ]

    def converted(part: Any) -> Any:
        names = [name for name in mixed if (part.features or {}).get(name) not in (None, datasets.Json())]
        if not names:
            return part
        features = datasets.Features({**part.features, **dict.fromkeys(names, datasets.Json())})
        part = part.map(_encoded, batched=True, fn_kwargs={"names": names}, features=features)
        if isinstance(part, datasets.Dataset):
            return part
        # A streaming dataset does not decode what `map` returns.
        return datasets.IterableDataset.from_generator(lambda: iter(part), features=features)

    return list(map(converted, parts))


def _shape(value: Any) -> object:
    """Returns a key that is equal for values to which Arrow would give the same type."""
    if isinstance(value, dict):
        return tuple((key, _shape(item)) for key, item in value.items())
    if isinstance(value, list):
        return frozenset(map(_shape, value))
    return float if isinstance(value, float) else type(value)


def _in_proportion(parts: Sequence[Any], fractions: Sequence[float]) -> list[Any]:
    """Takes the first rows of each dataset in these proportions, as many as the smallest allows."""
    shares = [fraction / sum(fractions) for fraction in fractions]
    size = min(len(part) / share for part, share in zip(parts, shares, strict=True) if share)
    return [part.select(range(round(share * size))) for part, share in zip(parts, shares, strict=True)]


@contextmanager
def _explain_errors(what: str) -> Iterator[None]:
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:  # The errors of `datasets` share no type.
        raise BurnishError(f"{what}: {explain_datasets_error(error)}") from error
