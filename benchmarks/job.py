"""The description of a benchmark job, and its result."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

GIB = 2**30


@dataclass(frozen=True)
class Size:
    """One step's work. Lengths are in tokens."""

    model: str  # a hub id, or a key of `models.SHAPES` for random weights
    lengths: tuple[int, ...]  # of each prompt, or of each chat before it is cut
    samples: int = 1  # completions, or answers, for each prompt
    new_tokens: int = 0  # in each of them
    max_length: int | None = None
    micro_batch: int = 1  # rows in each micro-batch of a peer; the engine plans its own
    lora_rank: int = 0  # on all linear layers; 0 trains every weight
    is_4bit: bool = False  # whether an adapter's base is NF4 with double quantisation
    stops_early: bool = False  # whether completions may end before `new_tokens`
    median_new_tokens: int = 0  # if so, for random weights: their median length
    questions: tuple[str, ...] = ()  # if given, the prompts, whatever their lengths
    turns: tuple[int, int] = (1, 1)  # the fewest and the most in an episode, each of `new_tokens`
    inserted_tokens: int = 0  # after each turn but the last
    tool_seconds: tuple[float, float] = (0, 0)  # of most calls, and of one in ten
    teacher: str | None = None  # for distillation


@dataclass(frozen=True)
class Job:
    """One side of a workload: a library, with its options."""

    side: str
    runner: str  # `module.function` in this package, from a `Job` to a `Measurement`
    size: Size
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # modules or programs, without which the job is skipped
    is_peer: bool = False
    ranks: int = 0  # the number of single-threaded processes, or 0 for one process with all cores
    steps: int = 3
    warm_up_steps: int = 1
    device: str = "cpu"
    bf16: bool = False
    scratch: Path = Path()  # shared by a run's jobs

    @property
    def all_steps(self) -> int:
        return self.warm_up_steps + self.steps


@dataclass(frozen=True)
class Measurement:
    """Counts are for one step."""

    step_seconds: list[float]  # after the warm-up
    peak_bytes: int
    tokens: int  # a prompt counts once for each of its completions; in `generate` it does not count
    flops: float  # see `models.needed_flops`
    generated_tokens: int | None = None
    start_bytes: int = 0  # held before the model was loaded: the interpreter and its libraries
    note: str = ""
    is_uneven: bool = False  # whether steps differ in their tokens, so that all figures are means

    @property
    def seconds(self) -> float:
        return statistics.mean(self.step_seconds) if self.is_uneven else statistics.median(self.step_seconds)

    @property
    def cost(self) -> float:
        """Sides are compared by the seconds of a step, or of a generated token if steps are uneven."""
        return self.seconds / (self.generated_tokens or 1) if self.is_uneven else self.seconds
