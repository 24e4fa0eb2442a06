"""DeepFM from a CSV file shaped like Criteo's logs, with one core for each rank."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import meters
from benchmarks.job import Job, Measurement
from benchmarks.sparse import SLOTS, draw_rows, scattered

_NUMERIC = [f"I{number}" for number in range(13)]


def _write_clicks(file: Path, rows: int, examples: int) -> None:
    """Writes a label, 13 counts, and 26 Zipf keys as eight hexadecimal digits."""
    random = np.random.default_rng(0)
    columns: dict[str, Any] = {"label": (random.random(examples) < 0.25).astype(np.int8)}
    columns |= {name: random.geometric(0.02, examples) for name in _NUMERIC}
    for slot, numbers in enumerate(draw_rows(rows, examples).numpy()):
        digits = (scattered(numbers.astype(np.int64)) >> 32).astype(np.int32).tobytes().hex().encode()
        columns[f"C{slot}"] = pa.array(np.frombuffer(digits, "S8")).cast(pa.string())
    pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(quoting_style="none"))


def deepfm(job: Job) -> Measurement:
    """A step here is a new model's whole `train()`, which parses the file, shuffles it and runs one epoch."""
    # Otherwise a single rank's background threads would use a second core.
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cores[int(os.environ["RANK"]) % len(cores)]])
    from burnish import CTRConfig, CTRTrainer
    from burnish.ranks.collectives import init_distributed

    options = dict(job.options)
    (batch,), rows, batches = job.size.lengths, options.pop("rows"), options.pop("batches")
    config = CTRConfig(
        output_dir=str(job.scratch / "ctr"),
        overwrite_output_dir=True,
        save_strategy="no",
        use_cpu=True,
        numeric_columns=_NUMERIC,
        per_device_train_batch_size=batch // job.ranks,
        logging_steps=0,
    )
    ranks, file = init_distributed(use_cpu=True, timeout=config.ddp_timeout), job.scratch / "clicks.csv"
    ranks.run_on_main("writing clicks", lambda: _write_clicks(file, rows, batch * batches))
    seconds = []
    for _ in range(job.all_steps):
        trainer = CTRTrainer("deepfm", replace(config, **options), file)
        started = time.perf_counter()
        result = trainer.train()
        seconds.append(time.perf_counter() - started)
    note = f"tokens are keys; {1 - result.metrics['train_runtime'] / seconds[-1]:.0%} before the first batch"
    note += f"; loss {result.training_loss:.5f}"
    keys = int(result.metrics["examples"]) * SLOTS
    return Measurement(seconds[job.warm_up_steps :], meters.peak_bytes("cpu"), keys, 0, note=note)
