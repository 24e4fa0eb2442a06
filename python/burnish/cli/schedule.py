"""The schedule command, which simulates a pipeline schedule without a model or a device."""

import contextlib
import json
import math
from dataclasses import dataclass
from typing import Any

from burnish.cli.command import Command
from burnish.configs.base import OptionsError
from burnish.configs.declare import engine, option
from burnish.configs.pipelining import SCHEDULES, PipelineOptions
from burnish.logs.files import prepare_output, write_output
from burnish.notices import notice

_MAX_PASSES = 100_000  # A pass is one micro-batch through one stage.


@dataclass
class ScheduleArguments(PipelineOptions):
    """Options of the schedule command."""

    pipeline_parallel_degree: int = option(4, "The number of ranks in the pipeline.")
    micro_batches: int = engine(8, "Micro-batches in a step.", also=["gradient_accumulation_steps"])
    forward_cost: float = engine(1.0, "The time of a forward pass through a rank's even share of the model.")
    input_gradient_cost: float = engine(1.0, "The same for an input-gradient pass.")
    weight_gradient_cost: float = engine(1.0, "The same for a weight-gradient pass.")
    transfer_cost: float = engine(0.0, "The time that a micro-batch takes from one rank to the next.")
    layers: int = engine(0, "Cut the stages from this many layers, as a run would. 0: the stages are even.")
    head_cost: float = engine(0.0, "With layers, the head's cost as a multiple of a layer's.")
    most_activations: float | None = option(None, "The most peak_activations that auto may choose.")
    json: bool = option(False, "Print each rank's actions and the simulated figures as JSON.")
    svg: str | None = option(None, "Draw the timeline in this file, and not in the terminal.")

    def engine_options(self) -> dict[str, Any]:
        return self.pipeline_options() | self._engine_values()

    def _problems(self) -> list[str]:
        try:
            ranks = self.pipeline_options()["pipeline_parallel_degree"]
        except OptionsError as error:
            return list(error.problems)
        # Some schedules give each rank two stages, and need two micro-batches for each.
        passes = ranks * max(self.virtual_pp_degree, 2) * max(self.micro_batches, 2 * ranks)
        if passes > _MAX_PASSES:
            return [
                f"These options make up to {passes:,} passes through a stage, and at most {_MAX_PASSES:,} "
                "are simulated. Lower pipeline_parallel_degree, virtual_pp_degree or micro_batches."
            ]
        return []


def schedule(arguments: ScheduleArguments) -> None:
    from burnish import _engine
    from burnish.logs import timeline

    arguments.validate()
    options = arguments.engine_options()
    if options["pipeline_schedule"] == "auto":
        most = math.inf if arguments.most_activations is None else arguments.most_activations
        options["pipeline_schedule"] = _engine.choose_schedule(json.dumps(options), most)
    chosen = json.loads(_engine.describe_schedule(json.dumps(options)))
    if chosen["micro_batches"] > arguments.micro_batches:
        notice(
            f"{chosen['schedule']} needs {chosen['micro_batches']} micro-batches, so that many are simulated"
        )
    if arguments.svg:
        write_output(prepare_output(arguments.svg), timeline.as_svg(chosen))
    if arguments.json:
        print(json.dumps(chosen))
        return
    if not arguments.svg:
        timeline.print_timeline(chosen)
    timeline.print_comparison(_all_schedules(options), chosen["schedule"])


def _all_schedules(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Simulates every schedule, except those with more stages than there are layers."""
    from burnish import _engine

    found = []
    for name in SCHEDULES:
        chunks = options["virtual_pp_degree"] if name in ("interleaved", "zero_bubble") else 1
        # Without a schedule name, Paddle's rules choose among the variants of the interleaved schedule.
        is_chosen_by_rule = name == "interleaved" and chunks > 1 and options["pipeline_schedule"] is None
        own = {"pipeline_schedule": None if is_chosen_by_rule else name, "virtual_pp_degree": chunks}
        with contextlib.suppress(_engine.Error):
            found.append(json.loads(_engine.describe_schedule(json.dumps(options | own))))
    return found


SCHEDULE_COMMAND = Command(
    "schedule", "Draw and compare pipeline schedules, with no device.", (ScheduleArguments,), schedule
)
