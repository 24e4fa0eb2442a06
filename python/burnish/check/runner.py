"""Runs each stage in its own process, prints the results, and keeps the report file up to date."""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from burnish.check.worker import Job, Result
from burnish.errors import BurnishError
from burnish.notices import printable
from burnish.redaction import redacted

FORMAT_VERSION = 1
_OUTPUT_CHARACTERS = 6000
# A stage needs no credentials, so it cannot print them. Launchers' settings would change its runs.
_WITHHELD_VARIABLES = re.compile(
    r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS)(_|$)|^(ACCELERATE|FSDP)_", re.I
)


@dataclass(frozen=True)
class Stage:
    name: str
    function: str
    ranks: int = 1
    needs_cuda: bool = False


ENVIRONMENT = Stage("environment", "burnish.check.environment:checks")
STAGES = (
    Stage("kernels", "burnish.check.kernels:operators"),
    Stage("sparse", "burnish.check.kernels:sparse_tables"),
    Stage("decoding", "burnish.check.stages:decoding"),
    Stage("graphs", "burnish.check.stages:graphs", needs_cuda=True),
    Stage("trainers", "burnish.check.stages:trainers"),
    Stage("learning", "burnish.check.stages:learning"),
    Stage("memory", "burnish.check.stages:memory_recovery", needs_cuda=True),
    Stage("offload", "burnish.check.stages:offload", needs_cuda=True),
    Stage("distributed", "burnish.check.stages:distributed", ranks=2),
)


class Report:
    """Rewrites its file after each result, so that an interrupted check leaves all that it found."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.counts: Counter[str] = Counter()
        self._results: list[dict[str, Any]] = []
        self.facts: dict[str, Any] = {"started": datetime.now(UTC).isoformat(timespec="seconds")}
        self.write(finished=False)

    def add(self, stage: str, result: Result) -> None:
        self.counts[result.status] += 1
        row = asdict(result)
        self.facts |= row.pop("facts")
        if result.error is not None and not math.isfinite(result.error):
            row["error"] = str(result.error)  # JSON has no NaN or infinity.
        self._results.append({"stage": stage} | {key: row[key] for key in row if row[key] not in (None, "")})
        self.write(finished=False)

    def write(self, *, finished: bool) -> None:
        counts = {status: self.counts[status] for status in ("passed", "failed", "skipped")}
        report = {"format_version": FORMAT_VERSION, "finished": finished, **counts, **self.facts}
        text = json.dumps(redacted(report | {"results": self._results}), indent=1)
        try:
            self._path.write_text(text.replace(os.path.expanduser("~/"), "~/") if Path.home().name else text)
        except OSError as error:
            raise BurnishError(
                f"{self._path} cannot be written ({error.strerror}). Give another --output_file."
            ) from error


def run_check(stages: Sequence[Stage], path: Path, *, use_cpu: bool, timeout: float) -> int:
    """Returns the exit status, which is 1 if any check failed."""
    report = Report(path)
    for result in run_stage(ENVIRONMENT, Job("", "", use_cpu=use_cpu), timeout):
        report.add(ENVIRONMENT.name, result)
        if result.status == "failed":
            _print(ENVIRONMENT.name, result)
    device, has_kernels = report.facts.get("device"), "path" in report.facts
    if device:
        report.facts.setdefault("path", "the plain operators")
        print(f"Checking {device}, with {report.facts['path']}.")
    print(_line("stage", "check", "error", "tolerance", ""), flush=True)

    for stage in stages:
        if not device:
            results = iter([Result(stage.name, "skipped", note="Burnish could not choose a device")])
        elif stage.needs_cuda and not device.startswith("cuda"):
            results = iter([Result(stage.name, "skipped", note="it applies only to a CUDA device")])
        else:
            results = run_stage(stage, Job("", "", device=device, has_kernels=has_kernels), timeout)
        for result in results:
            report.add(stage.name, result)
            _print(stage.name, result)

    report.write(finished=True)
    passed, failed, skipped = (report.counts[status] for status in ("passed", "failed", "skipped"))
    print(f"Wrote {printable(str(path))}. Attach it to a bug report.")
    print(f"{passed} of {passed + failed} checks passed, and {skipped} were skipped.")
    return 1 if failed else 0


def run_stage(stage: Stage, job: Job, timeout: float) -> Iterator[Result]:
    """If a check raises, crashes or times out, a new process continues with the check after it."""
    started = 0
    while True:
        with tempfile.TemporaryDirectory(prefix="burnish-check-") as folder:
            job = replace(job, function=stage.function, folder=folder, first_check=started)
            current, failure, log = None, None, Path(folder, "output.log")
            with contextlib.closing(_events(stage, job, log, timeout)) as events:
                for event in events:
                    if "started" in event:
                        current, started = event["started"], started + 1
                    elif "results" in event:
                        current = None
                        yield from (Result(**result) for result in event["results"])
                    else:
                        failure = failure or event["raised"]
            if failure is None:
                return
            name = current or ("exit" if started > job.first_check else "start")
            output = log.read_text(errors="replace")[-_OUTPUT_CHARACTERS:]
            yield Result(name, "failed", note=failure.partition("\n")[0], output=output)
            if current is None:
                return


def _events(stage: Stage, job: Job, log: Path, timeout: float) -> Generator[dict[str, Any], None, None]:
    """Starts the stage's ranks, and yields rank 0's events. A crash or a timeout is a last `raised` event."""
    job.events_file.touch()
    with contextlib.ExitStack() as stack:
        output, file = stack.enter_context(log.open("a")), stack.enter_context(job.events_file.open())
        job, ranks = replace(job, port=_free_port() if stage.ranks > 1 else 0), []
        for rank in range(stage.ranks):
            command = [sys.executable, "-P", "-m", "burnish.check.worker"]
            command.append(json.dumps(asdict(replace(job, rank=rank))))
            process = subprocess.Popen(
                command, env=_environment(), stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)

        deadline, unread = time.monotonic() + timeout, ""
        while True:
            # The statuses are read first, so that no event written before an exit is missed.
            statuses = [process.poll() for process in ranks]
            *lines, unread = (unread + file.read()).split("\n")
            for line in lines:
                yield json.loads(line)
                deadline = time.monotonic() + timeout
            if status := next(filter(None, statuses), None):
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                yield {"raised": f"the process of rank {statuses.index(status)} ended with: {cause}"}
                return
            if None not in statuses:
                return
            if time.monotonic() > deadline:
                for process in ranks:
                    process.send_signal(signal.SIGUSR1)
                    time.sleep(0.2)
                yield {"raised": f"it did not finish in {timeout:g} seconds"}
                return
            time.sleep(0.05)


def _environment() -> dict[str, str]:
    """Each stage starts as a single process, even inside a job of torchrun, Slurm or mpirun."""
    kept = {name: value for name, value in os.environ.items() if not _WITHHELD_VARIABLES.search(name)}
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    return kept | alone | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _print(stage: str, result: Result) -> None:
    numbers = ("" if value is None else f"{value:.2e}" for value in (result.error, result.tolerance))
    status = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}[result.status]
    print(
        printable(_line(stage, result.name, *numbers, ": ".join(filter(None, [status, result.note])))),
        flush=True,
    )


def _line(*cells: str) -> str:
    return "{:11}  {:42}  {:>9}  {:>9}  {}".format(*cells).rstrip()
