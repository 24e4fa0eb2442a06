"""Several datasets as one, as TRL's `get_dataset` mixes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets

from burnish.configs.scripts import DatasetConfig, DatasetMixtureConfig
from burnish.data.sources import advice, load_dataset
from burnish.errors import BurnishError

# A resumed run, and every rank, must hold out the same rows.
_SPLIT_SEED = 42


def mix(mixture: DatasetMixtureConfig) -> Any:
    """A `DatasetDict` of `train` and, with `test_split_size`, `test`."""
    if not mixture.datasets:
        raise BurnishError("The mixture has no datasets: list some under `datasets`.")
    parts = [_load(entry, mixture.streaming) for entry in mixture.datasets]
    if mixture.datasets[0].fraction is not None:
        parts = _in_proportion(parts, [entry.fraction or 0.0 for entry in mixture.datasets])
    with _explained("The mixture's datasets cannot be joined"):
        whole = datasets.concatenate_datasets(parts)
    if mixture.test_split_size is None:
        return datasets.DatasetDict(train=whole)
    size = mixture.test_split_size
    with _explained(f"test_split_size={size} cannot be held out"):
        return whole.train_test_split(test_size=int(size) if size >= 1 else size, seed=_SPLIT_SEED)


def _load(entry: DatasetConfig, streaming: bool) -> Any:
    with _explained(f"Cannot load the dataset {entry.path}"):
        if Path(entry.path).expanduser().is_file():
            rows = list(load_dataset(entry.path, split=entry.split))
            names = dict.fromkeys(name for row in rows for name in row)
            part = datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})
            part = part.to_iterable_dataset() if streaming else part
        else:
            where = {"data_dir": entry.data_dir, "data_files": entry.data_files, "split": entry.split}
            part = datasets.load_dataset(entry.path, entry.name, **where, streaming=streaming)
        return part if entry.columns is None else part.select_columns(entry.columns)


def _in_proportion(parts: Sequence[Any], fractions: Sequence[float]) -> list[Any]:
    """The first rows of each, as many as the scarcest allows."""
    shares = [fraction / sum(fractions) for fraction in fractions]
    size = min(len(part) / share for part, share in zip(parts, shares, strict=True) if share)
    return [part.select(range(round(share * size))) for part, share in zip(parts, shares, strict=True)]


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:  # The errors of `datasets` have no common base.
        raise BurnishError(f"{what}: {advice(error)}") from error
