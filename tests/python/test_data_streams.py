"""Streams in several epochs, generators, and the temporary file that rows wait in."""

import errno
import io
import itertools
import os
import tempfile

import datasets
import numpy as np
import pytest
import runs
import torch

from burnish import BurnishError, SFTConfig, data
from burnish.data import rows as rows_module
from burnish.data import storage
from burnish.data.cache import Limit
from burnish.data.sources import pick_split
from burnish.data.storage import DiskList, RowFetcher, Stream, shuffled


class Recording(torch.utils.data.IterableDataset):
    """Notes the epoch of each pass."""

    def __init__(self, rows):
        self.rows, self.epoch, self.passes = rows, None, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.passes.append(self.epoch)
        return iter(self.rows)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(rows_module, "READ_AHEAD", Limit(rows=50, mebibytes=1))
    monkeypatch.setattr(rows_module, "LONGEST_GENERATOR", Limit(rows=500, mebibytes=2))
    monkeypatch.setattr(rows_module, "MAX_EVAL_STREAM_ROWS", 50)


def in_epoch(fetcher, epoch, count):
    fetcher.set_epoch(epoch)
    return fetcher.fetch(list(range(count)))


def test_each_epoch_of_a_stream_has_its_own_order():
    fetcher = RowFetcher(shuffled(Stream(lambda: range(1500)), seed=7))
    orders = [in_epoch(fetcher, epoch, 2000) for epoch in (0, 1, 2, 1)]
    assert all(sorted(order) == list(range(1500)) for order in orders)
    assert orders[0] != orders[1] == orders[3] != orders[2]
    assert orders[0] == list(storage._buffered_shuffle(range(1500), np.random.default_rng(7)))


@pytest.mark.parametrize("packing", [False, True])
def test_the_epoch_reaches_the_dataset_through_every_wrapper(packing, tokenizer):
    source = Recording([{"words": row["text"]} for row in runs.TEXTS])
    args = SFTConfig(packing=packing, shuffle_dataset=True, max_length=32)
    examples = data.sft_dataset(data.map_columns(source, {"text": "words"}), tokenizer, args)
    assert set(source.passes) == {0}
    assert in_epoch(examples, 3, 2) and source.passes[-1] == 3


def test_a_slice_of_a_stream_keeps_its_rows_so_that_none_held_out_is_trained_on():
    stream = datasets.Dataset.from_list([{"row": row} for row in range(40)]).to_iterable_dataset(num_shards=8)
    sliced = pick_split({"train": stream}, "train[:10]", "rows")
    fetcher = RowFetcher(Stream(lambda: rows_module.enumerate_rows(sliced)))
    assert {row["row"] for epoch in range(4) for _, row in in_epoch(fetcher, epoch, 40)} == set(range(10))


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_a_resumed_stream_is_in_its_epoch(kind, model_folder, tmp_path):
    rows = runs.rows(kind)[: 2 if kind == "GRPO" else 8]
    options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    options |= {} if kind == "DPO" else {"shuffle_dataset": True}

    def train(name, resume=None):
        source = Recording(rows)
        stream = datasets.Dataset.from_list(rows).to_iterable_dataset().shuffle(seed=1)
        source.rows, source.set_epoch = stream, lambda epoch: (stream.set_epoch(epoch), epochs.append(epoch))
        run = runs.trainer(kind, model_folder(), tmp_path / name, options, train_dataset=source)
        run.train(resume)
        return runs.weights(run)

    epochs = []
    unbroken = train("unbroken")
    assert list(dict.fromkeys(epochs)) == [0, 1, 2]
    assert not runs.changed(unbroken, train("resumed", tmp_path / "unbroken/checkpoint-3"))


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_a_finite_generator_trains_as_its_list_does(kind, model_folder, tmp_path):
    rows, options = runs.rows(kind)[:4], {"max_steps": -1, "num_train_epochs": 2}
    listed, generated = (
        runs.trained(kind, model_folder(), tmp_path / name, options, train_dataset=dataset)
        for name, dataset in (("list", rows), ("generator", iter(rows)))
    )
    assert generated.state.epoch == 2
    assert not runs.changed(runs.weights(listed), runs.weights(generated))


def test_a_generators_rows_are_unchanged(tokenizer):
    judge = object()
    rows = [{"judge": judge}, {"nested": [lambda: 0]}, {"text": "007", "pair": (1, 2.0), "none": None}]
    assert list(rows_module.as_rows(iter(rows))) == rows
    first, second = (data.sft_dataset(form(runs.TEXTS), tokenizer, SFTConfig()) for form in (list, iter))
    assert first.fingerprint() == second.fingerprint()


def test_a_generator_past_the_limit_is_a_stream_that_repeats(small_limits):
    rows = [{"row": row} for row in range(120)]
    stream = rows_module.training_rows(iter(rows), max_steps=10)
    assert rows_module.is_stream(stream) and list(stream) == list(stream) == rows
    assert len(rows_module.training_rows(iter(rows), max_steps=-1)) == 120


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_an_endless_generator_needs_max_steps(kind, small_limits, model_folder, tmp_path):
    rows = runs.rows(kind)
    assert (
        runs.trained(kind, model_folder(), tmp_path, train_dataset=itertools.cycle(rows)).state.global_step
        == 2
    )
    with pytest.raises(BurnishError, match=r"not ended after 500 rows.*set max_steps"):
        runs.trainer(kind, model_folder(), tmp_path, {"max_steps": -1}, train_dataset=itertools.cycle(rows))


@pytest.mark.parametrize("cell", ["x" * 100_000, np.zeros(100_000, np.uint8)], ids=["text", "array"])
def test_long_rows_reach_the_limit_sooner(cell, small_limits):
    counter = itertools.count()
    with pytest.raises(BurnishError, match="2 MiB"):
        rows_module.training_rows(({"text": cell} for _ in counter), max_steps=-1)
    assert next(counter) == 21


@pytest.mark.parametrize("form", [iter, Recording])
def test_an_endless_eval_dataset_is_refused_before_training(form, small_limits, model_folder, tmp_path):
    with pytest.raises(BurnishError, match="eval_dataset has not ended after 50 rows"):
        runs.trainer("SFT", model_folder(), tmp_path, eval_dataset=form(itertools.cycle(runs.TEXTS)))
    assert (
        "eval_loss" in runs.trainer("SFT", model_folder(), tmp_path, eval_dataset=form(runs.TEXTS)).evaluate()
    )


def test_a_dataset_with_a_length_is_read_no_further(tokenizer):
    class Repeating(Recording):
        def __len__(self):
            return 5

    assert data.sft_dataset(Repeating(itertools.cycle(runs.TEXTS)), tokenizer, SFTConfig()).size() == 5


@pytest.mark.parametrize("size", [10, 100_000], ids=["when flushed", "when written"])
def test_a_full_tmpdir_is_named(size, tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: io.BufferedRandom(Full()))
    with pytest.raises(BurnishError, match=f"in {tmp_path}: No space left.*TMPDIR"):
        DiskList(["x" * size])
