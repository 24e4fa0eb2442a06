"""Seconds to a command's first output and first step, cold and cached, and its peak memory.

python -m benchmarks.startup --rows 200000 2000000

"Silence" is the longest gap between lines of a log file. "Tokenising" is the memory of the process and its
workers during that stage, and "Peak" is the main process's up to the first step. It needs Linux.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.texts import QUESTIONS

_SAMPLE_SECONDS = 0.5
_ONE_STEP = "--max_steps 1 --logging_steps 1 --save_strategy no --per_device_train_batch_size 2"
_FLAGS = {
    "sft": "",
    "dpo": "",
    "grpo": "--num_generations 2 --max_completion_length 8 --reward_funcs think_format_reward",
}


@dataclass
class Start:
    first_output: float = 0.0
    first_step: float = 0.0
    longest_silence: float = 0.0
    tokenising_bytes: int = 0  # This is the highest sample of the process with its workers.
    peak_bytes: int = 0


def write_rows(path: Path, command: str, count: int) -> None:
    """Writes chats of about 200 tokens, all different."""
    draw, words = random.Random(0), " ".join(QUESTIONS).split()

    def turn(role: str, length: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(draw.choices(words, k=length))}]

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            question, answer = turn("user", 45), turn("assistant", 75)
            if command == "dpo":
                row = {"prompt": question, "chosen": answer, "rejected": turn("assistant", 75)}
            else:
                row = {"messages": question + answer} if command == "sft" else {"prompt": question}
            file.write(json.dumps(row) + "\n")


def _status_bytes(path: str, name: str) -> int:
    lines = Path(path).read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{name}:"))


def _memory_of(process: int) -> int:
    """The proportional set size of a process and its workers, in which a shared page counts once."""
    total = 0
    with suppress(OSError):
        total += _status_bytes(f"/proc/{process}/smaps_rollup", "Pss")
        total += sum(
            map(_memory_of, map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split()))
        )
    return total


def measure(words: list[str], cache: Path) -> Start:
    """Runs a command to its first step."""
    start, tokenises, started = Start(), threading.Event(), time.perf_counter()
    environment = os.environ | {"BURNISH_CACHE": str(cache), "TTY_COMPATIBLE": "0"}
    command = [sys.executable, "-m", "burnish", *words]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:

        def sample() -> None:
            while tokenises.wait():
                start.tokenising_bytes = max(start.tokenising_bytes, _memory_of(run.pid))
                time.sleep(_SAMPLE_SECONDS)

        threading.Thread(target=sample, daemon=True).start()
        last = 0.0
        for line in run.stderr or ():
            now = time.perf_counter() - started
            print(f"{now:7.1f}  {line}", end="", file=sys.stderr)
            start.first_output = start.first_output or now
            start.longest_silence, last = max(start.longest_silence, now - last), now
            if line.startswith("Tokenising") and "took" not in line:
                tokenises.set()
            else:
                tokenises.clear()
            if line.startswith("step 1/"):
                start.first_step, start.peak_bytes = now, _status_bytes(f"/proc/{run.pid}/status", "VmHWM")
                run.kill()
                return start
    raise SystemExit("The command ended before its first step.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--command", choices=list(_FLAGS), default="sft")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub id or a folder."
    )
    arguments = parser.parse_args()
    table = [
        "| Rows | Cache | First output, s | Silence, s | First step, s | Tokenising, MiB | Peak, MiB |",
        "|---|---|---|---|---|---|---|",
    ]
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_rows(folder / "rows.jsonl", arguments.command, count)
            for state in ("cold", "cached"):
                words = [arguments.command, *_ONE_STEP.split(), *_FLAGS[arguments.command].split()]
                words += [
                    "--model_name_or_path",
                    arguments.model,
                    "--dataset_name",
                    str(folder / "rows.jsonl"),
                ]
                start = measure([*words, "--output_dir", str(folder / state)], folder / "cache")
                seconds = (start.first_output, start.longest_silence, start.first_step)
                cells = [
                    f"{count:,}",
                    state,
                    *(f"{each:.1f}" for each in seconds),
                    *(
                        f"{each >> 20:,}" if each else ""
                        for each in (start.tokenising_bytes, start.peak_bytes)
                    ),
                ]
                table.append(f"| {' | '.join(cells)} |")
    print(*table, sep="\n")


if __name__ == "__main__":
    main()
