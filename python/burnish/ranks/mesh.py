"""Lays a run out over the ranks of its launch."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.notices import notice
from burnish.ranks.joining import Ranks, join
from burnish.ranks.launch import share_of_cores
from burnish.ranks.layout import Layout

# Scripts put times and ranks into these, and only the first rank's count.
_OWN_OPTIONS = (
    "output_dir",
    "run_name",
    "model_init_kwargs",
    "disable_tqdm",
    "report_to",
    "hub_",
    "trackio_",
)


@dataclass(frozen=True)
class Mesh:
    ranks: Ranks
    layout: Layout
    engine: _engine.Mesh

    @classmethod
    def open(
        cls, args: TrainingConfig, layout: Layout, config: str, model: Callable[[], dict[str, Any]]
    ) -> Self:
        """`config` is the policy's. `model` gives its options, which name a device once the rank has one."""
        options = layout.options | {"micro_batches": args.gradient_accumulation_steps}
        is_auto = options.get("pipeline_schedule") == "auto"
        if is_auto:
            options["pipeline_schedule"] = None
        _engine.check_pipeline(config, json.dumps(options))

        ranks = join(use_cpu=args.use_cpu, timeout=args.ddp_timeout)
        agree_on_options(ranks, args, layout)
        groups = {role: ranks.open_group(sets) for role, sets in layout.groups().items()}
        engine = _engine.Mesh(ranks.world, groups, json.dumps(options))
        if is_auto:
            chosen = engine.choose_schedule(config, json.dumps(args.engine_options() | model()))
            engine = _engine.Mesh(ranks.world, groups, json.dumps(options | {"pipeline_schedule": chosen}))
            notice(f"pipeline_schedule auto takes {chosen}, the fastest in simulation that fits memory")
        if ranks.launch.size > 1 and (options["offload"] or not ranks.on_gpus):
            _remark_on_threads(ranks)
        if layout.pipeline > 1:
            _remark_on(engine, options)
        return cls(ranks, layout, engine)


def agree_on_options(ranks: Ranks, args: TrainingConfig, layout: Layout) -> None:
    """Raises on all ranks if they differ. All take the first rank's output_dir."""
    shared = {
        name: value for name, value in args.honoured_values().items() if not name.startswith(_OWN_OPTIONS)
    }
    ranks.require_same({"the trainer": args.kind, **shared, "the layout": dataclasses.asdict(layout)})
    args.output_dir = ranks.gather(args.output_dir, "comparing options")[0]


def _remark_on_threads(ranks: Ranks) -> None:
    if torch.get_num_threads() == 1 < (share := share_of_cores(ranks.launch.local_size)):
        notice(f"each rank computes on one thread, as is torchrun's default: set OMP_NUM_THREADS={share}")


def _remark_on(mesh: _engine.Mesh, options: Mapping[str, Any]) -> None:
    if options["micro_batches"] < mesh.least_micro_batches:
        notice(
            f"{mesh.schedule} needs {mesh.least_micro_batches} micro-batches, which is more than "
            "gradient_accumulation_steps, so each batch is cut finer, with empty ones if need be"
        )
    if options["forward_backward_overlap_scheduler"] and not mesh.can_overlap:
        notice(
            f"forward_backward_overlap_scheduler has no effect in {mesh.schedule}, which has no such pairs"
        )
    if options["best_unbalanced_scheduler"] and mesh.schedule != "interleaved":
        notice(f"best_unbalanced_scheduler has no effect in {mesh.schedule}, only in interleaved")
