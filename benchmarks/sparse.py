"""A table alone: lookup, backward and row-wise Adagrad, on Zipf keys. Every row exists beforehand."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import meters
from benchmarks.job import Job, Measurement

SLOTS = 26
_BATCHES_A_STEP = 32  # the table's pass_steps
_RATE = 0.05


def scattered(rows: Any) -> Any:
    """Maps row numbers to keys that are spread over all 64 bits."""
    return rows * -0x61C8864680B583EB


def draw_rows(rows: int, examples: int) -> torch.Tensor:
    """[slots, examples] int32: row numbers within each slot. The lowest numbers are the most frequent."""
    shares = np.arange(1, rows // SLOTS + 1) ** -1.05
    random, drawn = np.random.default_rng(0), np.empty((SLOTS, examples), np.int32)
    for slot in drawn:
        slot[:] = np.repeat(np.arange(len(shares)), random.multinomial(examples, shares / shares.sum()))
        random.shuffle(slot)
    return torch.from_numpy(drawn)


def fill(table: Any, rows: int) -> None:
    """Creates the rows in random order, so that their placement does not favour the hot ones."""
    values = torch.empty(1 << 16, table.columns // SLOTS).uniform_(-0.01, 0.01)
    for slot in range(SLOTS):
        for numbers in torch.randperm(rows // SLOTS, dtype=torch.int32).split(len(values)):
            table.assign(scattered(numbers.long()), values[: len(numbers)], slot)


def _batches(job: Job) -> list[torch.Tensor]:
    """No batch repeats. There are more than are timed, so that prefetching continues through every step."""
    (batch,) = job.size.lengths
    drawn = draw_rows(job.options["rows"], batch * _BATCHES_A_STEP * (job.all_steps + 2))
    return [part.contiguous().to(job.device) for part in drawn.split(batch, 1)]


def ours(job: Job) -> Measurement:
    from burnish import SparseTable

    options = dict(job.options)
    rows, width, prefetches = options.pop("rows"), options.pop("width"), options.pop("prefetches", True)
    table = SparseTable([width] * SLOTS, device=job.device, sparse_learning_rate=_RATE, **options)
    fill(table, rows)
    batches = [scattered(part.long()).T for part in _batches(job)]
    keys = (
        (prepared for _, prepared in table.prefetch(batches, lambda batch: batch)) if prefetches else batches
    )
    return _measure((table(one) for one in keys), job)


def fbgemm(job: Job) -> Measurement:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as peer

    on_gpu = job.device == "cuda"
    place = peer.EmbeddingLocation.DEVICE if on_gpu else peer.EmbeddingLocation.HOST
    device = peer.ComputeDevice.CUDA if on_gpu else peer.ComputeDevice.CPU
    tables = peer.SplitTableBatchedEmbeddingBagsCodegen(
        [(job.options["rows"] // SLOTS, job.options["width"], place, device)] * SLOTS,
        optimizer=peer.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=_RATE,
        bounds_check_mode=peer.BoundsCheckMode.NONE,
        embedding_table_index_type=(index := getattr(torch, job.options["index"])),
        embedding_table_offset_type=index,
    )
    batches = [part.flatten().to(index) for part in _batches(job)]
    offsets = torch.arange(len(batches[0]) + 1, dtype=index, device=job.device)
    return _measure((tables(numbers, offsets) for numbers in batches), job)


def _measure(outputs: Iterator[torch.Tensor], job: Job) -> Measurement:
    (batch,) = job.size.lengths
    gradient = torch.randn(batch, SLOTS * job.options["width"], device=job.device)

    def step() -> None:
        for _ in range(_BATCHES_A_STEP):
            next(outputs).backward(gradient)

    seconds = [taken / _BATCHES_A_STEP for taken in meters.time_steps(step, job)]
    return Measurement(seconds, meters.peak_bytes(job.device), batch * SLOTS, 0, note="tokens are keys")
