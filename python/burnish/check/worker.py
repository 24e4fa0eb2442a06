"""The process of one stage. It appends a JSON line to a file before each check, and another after it."""

import faulthandler
import json
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from burnish.errors import BurnishError


@dataclass(frozen=True)
class Job:
    """What the runner asks of one process."""

    function: str  # `module:function`, which takes this job and yields its checks
    folder: str  # for temporary files, shared by the ranks
    first_check: int = 0  # earlier checks ran in a process that has ended
    device: str = "cpu"
    use_cpu: bool = False
    has_kernels: bool = True
    rank: int = 0
    port: int = 0  # of the ranks' rendezvous

    @property
    def events_file(self) -> Path:
        return Path(self.folder, f"rank-{self.rank}.jsonl")


@dataclass
class Result:
    """One row of the report."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    error: float | None = None
    tolerance: float | None = None
    note: str = ""
    seconds: float | None = None
    output: str = ""  # the end of what the process printed, if it raised, crashed or timed out
    facts: dict[str, Any] = field(default_factory=dict)  # added to the top level of the report

    @classmethod
    def measured(cls, name: str, error: float, tolerance: float, note: str = "") -> Self:
        """A NaN fails."""
        return cls(name, "passed" if error <= tolerance else "failed", error, tolerance, note)


class Check(NamedTuple):
    """`run` takes the name, and returns one row or several."""

    name: str
    run: Callable[[str], Result | Sequence[Result]]


def main(job: Job) -> int:
    def send(**event: Any) -> None:
        with job.events_file.open("a") as file:
            file.write(json.dumps(event) + "\n")

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The runner asks for the stacks before it kills a process.
    try:
        checks: Iterable[Check] = pkgutil.resolve_name(job.function)(job)
        for check in list(checks)[job.first_check :]:
            send(started=check.name)
            start = time.monotonic()
            found = check.run(check.name)
            results = [found] if isinstance(found, Result) else found
            seconds = round(time.monotonic() - start, 2)
            send(results=[asdict(result) | {"seconds": seconds} for result in results])
    except Exception as error:
        # After a CUDA error the process cannot use its device, so the next check needs a new process.
        traceback.print_exc()
        send(raised=str(error) if isinstance(error, BurnishError) else f"{type(error).__name__}: {error}")
        return 1
    return 0


if __name__ == "__main__":
    # The stages import this module by its name, and must get the same classes.
    from burnish.check import worker

    sys.exit(worker.main(worker.Job(**json.loads(sys.argv[1]))))
