"""DeepFM on Zipf keys, from a table that is filled first and may be far larger than its RAM."""

import contextlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks import meters
from benchmarks.job import Job, Measurement
from benchmarks.sparse import SLOTS, draw_rows, fill, scattered
from benchmarks.sparse_workloads import ROW_BYTES


def _warm_page_cache(folder: Path) -> None:
    """Puts RocksDB's files in the system's page cache, so that the result does not depend on the disk."""
    for file in folder.glob("*/*.sst"):
        with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
            while stream.read(1 << 20):
                pass


def deepfm(job: Job) -> Measurement:
    """A step here is `batches` batches. Memory is the peak from before the table is filled."""
    from burnish import CTRConfig, CTRTrainer

    options = dict(job.options)
    (batch,), rows, batches = job.size.lengths, options.pop("rows"), options.pop("batches")
    # The last step is not timed, since it has nothing to prefetch.
    drawn = draw_rows(rows, batch * batches * (job.all_steps + 1))

    def blocks() -> Iterator[pa.RecordBatch]:
        random = np.random.default_rng(0)
        for part in drawn.split(batch, 1):
            columns = {f"slot {slot}": scattered(part.numpy()[slot].astype("int64")) for slot in range(SLOTS)}
            yield pa.record_batch(columns | {"label": random.random(batch) < 0.25})

    config = CTRConfig(
        output_dir=str(job.scratch / "deepfm"),
        overwrite_output_dir=True,
        save_strategy="no",
        use_cpu=job.device == "cpu",
        per_device_train_batch_size=batch,
        shuffle_rows=0,
        logging_steps=batches,
        **options,
    )
    trainer = CTRTrainer("deepfm", config, blocks)
    with meters.sampling_anonymous_memory() as samples:
        fill(trainer.table, rows)
        _warm_page_cache(job.scratch / "deepfm")
        trainer.train()
    idle, peak = samples[0], max(samples)
    logs = trainer.state.log_history[job.warm_up_steps - 1 : job.all_steps]
    seconds = [batch / entry["examples_per_second"] for entry in logs[1:]]
    reads = max(later["disk_reads"] - earlier["disk_reads"] for earlier, later in pairwise(logs)) / batches
    note = f"tokens are keys; {logs[-1]['table_rows']:,} rows"
    if budget := options.get("host_memory"):
        on_device = logs[-1]["device_rows"] * ROW_BYTES
        note += f"; up to {reads:,.0f} disk reads a batch; above the idle size and one pass's rows "
        note += f"({on_device / 1e6:.0f} MB), {(peak - idle - on_device) / budget:.2f} times host_memory"
    return Measurement(seconds, peak, batch * SLOTS, 0, start_bytes=idle, note=note)
