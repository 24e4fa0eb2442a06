"""Runs Burnish's check, tests and benchmarks on this machine's GPU. It needs Python 3.12 and torch 2.11.

Each stage has a time limit under 10 minutes, and all four end within 25. A stage appends to its log as it
goes, and summary.json is rewritten after each command. Stages may be run one at a time, in any order.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

KIT = Path(__file__).resolve().parent
# After SIGINT, pytest has this long to print its failures before it is killed.
GRACE_SECONDS = 10
PROBE_SECONDS = 40
GOOGLETEST_SHARDS = 6

_PROBE = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA device.")
from burnish import BurnishError, installed
try:
    installed.import_library("_engine")
except BurnishError as error:
    sys.exit(str(error))
"""
# Importing torch loads the libraries that the tests are linked with, from wherever this machine has them.
_GOOGLETEST = """
import ctypes, os, sys, torch
library, shards, shard, *flags = sys.argv[1:]
os.environ.update(GTEST_TOTAL_SHARDS=shards, GTEST_SHARD_INDEX=shard)
words = [word.encode() for word in (library, *flags)]
sys.exit(ctypes.CDLL(library).main(len(words), (ctypes.c_char_p * (len(words) + 1))(*words)))
"""

# Each command's name, and its arguments to Python.
Commands = dict[str, list[str]]


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    commands: Callable[[Path], Commands]  # takes the output folder
    is_parallel: bool = False


@dataclass
class Deadline:
    """Shared by a stage's threads. Ctrl-C moves it into the past."""

    time: float

    def has_passed(self) -> bool:
        return time.monotonic() > self.time


def check(output: Path) -> Commands:
    return {"check": ["-m", "burnish", "check", "--timeout", "90", "--output_file", f"{output}/check.json"]}


def googletest(_: Path) -> Commands:
    """Each shard is a process, so a crash loses only the rest of one shard."""
    library = str(KIT / "python/burnish/libburnish_device_tests.so")
    return {
        f"shard {shard}": ["-c", _GOOGLETEST, library, str(GOOGLETEST_SHARDS), str(shard), "--device=cuda"]
        for shard in range(GOOGLETEST_SHARDS)
    }


def pytest(_: Path) -> Commands:
    """Each file that runs on a GPU has its own process. One more counts the other tests as skipped."""
    command = ["-m", "pytest", "--device=cuda", "--skip-missing-packages", "-p", "no:cacheprovider"]
    files = sorted(KIT.glob("tests/python/test_*.py"))
    on_gpu = [file for file in files if "mark.every_device" in file.read_text()]
    commands = {file.stem: [*command, "-v", "--tb=short", str(file)] for file in on_gpu}
    return commands | {"other files": [*command, "-q", *(f"--ignore={file}" for file in on_gpu)]}


def benchmarks(output: Path, *flags: str) -> Commands:
    """Burnish runs alone first, so that a slow peer cannot use up the time that its figures need."""
    command = ["-m", "benchmarks", "--device=cuda", *flags]
    ours = ["--only=ours", "sft", "grpo", "dpo", "head", "generate", "sft-1.5b", "sparse"]
    return {
        "burnish": [*command, f"--json={output}/benchmarks-burnish.json", *ours],
        "with peers": [*command, f"--json={output}/benchmarks-peers.json", "head", "dpo", "sft", "grpo"],
    }


STAGES = (
    Stage("check", 270, check),
    Stage("googletest", 120, googletest, is_parallel=True),
    Stage("pytest", 500, pytest, is_parallel=True),
    Stage("benchmarks", 520, benchmarks),
)


def run_stage(stage: Stage, output: Path, environment: dict[str, str]) -> bool:
    """Returns whether every command passed within the stage's time limit."""
    deadline, lock = Deadline(time.monotonic() + stage.seconds), threading.Lock()
    commands = stage.commands(output)
    results: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in commands}
    _save_summary(output, stage, results)
    if stage.is_parallel:
        environment = environment | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}

    def run(name: str) -> None:
        if not deadline.has_passed():
            results[name] = _run_command(name, commands[name], environment, log, deadline)
        with lock:
            _save_summary(output, stage, results)
            print(f"{stage.name}, {name}: {results[name]['status']}. {results[name].get('last_line', '')}")

    workers = min(8, max(len(os.sched_getaffinity(0)) // 2, 1)) if stage.is_parallel else 1
    with (output / f"{stage.name}.log").open("w", buffering=1) as log, ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(run, commands))
        except KeyboardInterrupt:
            deadline.time = 0
            raise
    return all(result["status"] == "passed" for result in results.values())


def _run_command(
    name: str, arguments: list[str], environment: dict[str, str], log: TextIO, deadline: Deadline
) -> dict[str, Any]:
    """The command leads a process group, so that the processes that it starts end with it."""
    start, last_line, interrupted_at = time.monotonic(), "", None
    with tempfile.NamedTemporaryFile() as printed, open(printed.name, errors="replace") as reader:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=KIT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        unfinished_line, has_ended = "", False
        while not has_ended:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            has_ended, now = process.returncode is not None, time.monotonic()
            if not has_ended and interrupted_at is None and deadline.has_passed():
                interrupted_at = now
                os.killpg(process.pid, signal.SIGINT)
            if has_ended or (interrupted_at is not None and now > interrupted_at + GRACE_SECONDS):
                has_ended = True
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            *lines, unfinished_line = (unfinished_line + reader.read() + "\n" * has_ended).split("\n")
            for last_line in filter(str.strip, lines):
                log.write(f"[{name}] {last_line}\n")
    # pytest's status is 5 when it skipped a whole file, for a package that is missing.
    has_passed = process.returncode == 0 or (process.returncode == 5 and "pytest" in arguments)
    status = "timed out" if interrupted_at is not None else "passed" if has_passed else "failed"
    seconds = round(time.monotonic() - start, 1)
    return {"status": status, "exit_status": process.returncode, "seconds": seconds, "last_line": last_line}


def _save_summary(output: Path, stage: Stage, results: dict[str, dict[str, Any]]) -> None:
    path = output / "summary.json"
    summary = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(summary | {stage.name: results}, indent=1))


def _environment(packages: Path) -> dict[str, str]:
    """Unpacks into `packages` each wheel whose package this machine lacks. Nothing is installed."""
    for wheel in KIT.glob("wheels/*.whl"):
        if importlib.util.find_spec(wheel.name.partition("-")[0]) is None:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
    paths = {"PYTHONPATH": [KIT / "python", packages], "LD_LIBRARY_PATH": [KIT / "lib"]}
    variables = {
        name: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
        for name, folders in paths.items()
    }
    return {**os.environ, **variables, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def main(words: Sequence[str] | None = None) -> int:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(names)} (default: all)")
    add("--output", type=Path, default=Path("results"), help="the folder for the results (default: results)")
    add("--toy", action="store_true", help="run the benchmarks on a tiny model, for a rehearsal")
    add("--python", nargs=argparse.REMAINDER, help="run Python in the kit's folder, with its packages")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.stages if name not in names]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(names)}")
    if sys.version_info[:2] != (3, 12):
        parser.error(f"the kit was built for Python 3.12, but this is Python {sys.version.split()[0]}")
    if importlib.util.find_spec("torch") is None:
        parser.error(f"the kit needs torch 2.11, but {sys.executable} has no torch")

    with tempfile.TemporaryDirectory() as packages:
        environment = _environment(Path(packages))
        if arguments.python is not None:
            return subprocess.run([sys.executable, *arguments.python], cwd=KIT, env=environment).returncode
        # A slow first import is no reason to give up: the stages have their own limits.
        with contextlib.suppress(subprocess.TimeoutExpired):
            if subprocess.run(
                [sys.executable, "-c", _PROBE], env=environment, timeout=PROBE_SECONDS
            ).returncode:
                return 2
        output = arguments.output.resolve()
        output.mkdir(parents=True, exist_ok=True)
        stages = [stage for stage in STAGES if stage.name in (arguments.stages or names)]
        if arguments.toy:
            toy = Stage("benchmarks", STAGES[-1].seconds, lambda output: benchmarks(output, "--toy"))
            stages = [toy if stage.name == toy.name else stage for stage in stages]
        passed = [run_stage(stage, output, environment) for stage in stages]
    print(f"The results are in {output}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
