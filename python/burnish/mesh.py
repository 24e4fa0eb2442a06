"""Arranges the ranks of a run into a device mesh of pipeline stages, replicas and shards."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.configs.parallel import ParallelOptions
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.ranks.collectives import Ranks, init_distributed
from burnish.ranks.launch import Launch, cores_per_rank

# These may differ between ranks, since scripts put times and rank numbers in them. Rank 0's values are used.
_PER_RANK_OPTIONS = (
    "output_dir",
    "run_name",
    "model_init_kwargs",
    "disable_tqdm",
    "report_to",
    "hub_",
    "trackio_",
)


@dataclass(frozen=True)
class Layout:
    """The size of each dimension of the mesh, and the engine's options for it.

    Each pipeline stage has `copies` copies of its weights, and each copy is sharded over `shards` ranks. A
    rank's number is (pipeline rank * copies + copy) * shards + shard.
    """

    pipeline: int
    copies: int
    shards: int
    options: dict[str, Any]

    @classmethod
    def of(cls, args: ParallelOptions, launch: Launch) -> Self:
        """Computes the layout, or raises an error naming the option that does not divide the ranks."""
        sharding, pipelining = args.sharding(), args.pipeline_options()
        pipeline = pipelining["pipeline_parallel_degree"]
        if launch.size % pipeline:
            raise BurnishError(
                f"pipeline_parallel_degree is {pipeline}, which does not divide the number of ranks, "
                f"{launch.size}. Change it, or start a multiple of {pipeline} ranks, as with torchrun."
            )
        replicas = launch.size // pipeline
        usual = min(replicas, launch.local_size) if sharding.strategy.startswith("hybrid") else replicas
        shards = 1 if sharding.strategy == "no_shard" or launch.size == 1 else sharding.size or usual
        if replicas % shards:
            raise BurnishError(
                f"A copy of the weights would be sharded over {shards} ranks, which does not divide the "
                f"{replicas} data-parallel ones. Set fsdp_size in fsdp_config to a number that does."
            )
        options = {"reshard_after_forward": sharding.reshards_after_forward, "offload": sharding.offload}
        options |= {"no_sync": args.no_sync} | (pipelining if pipeline > 1 else {})
        return cls(pipeline, replicas // shards, shards, options)

    @property
    def replicas(self) -> int:
        return self.copies * self.shards

    def groups(self) -> dict[str, list[range]]:
        """Returns the ranks of every process group, by its role. "embedding" joins the end stages."""
        replicas, shards, size = self.replicas, self.shards, self.pipeline * self.replicas
        stages = range(0, size, replicas)
        return {
            "shard": [range(first, first + shards) for first in range(0, size, shards)],
            "replicate": [
                range(at + shard, at + replicas, shards) for at in stages for shard in range(shards)
            ],
            "data_parallel": [range(first, first + replicas) for first in stages],
            "pipeline": [range(replica, size, replicas) for replica in range(replicas)],
            "embedding": [
                range(replica, size, max(size - replicas, replicas)) for replica in range(replicas)
            ],
        }


@dataclass(frozen=True)
class Mesh:
    ranks: Ranks
    layout: Layout
    engine: _engine.Mesh

    @classmethod
    def open(
        cls, args: TrainingConfig, layout: Layout, config: str, model: Callable[[], dict[str, Any]]
    ) -> Self:
        """Connects the ranks and creates their process groups.

        `config` is the policy's config as JSON. `model` returns its load options, and is called only after
        this rank has chosen its device.
        """
        options = layout.options | {"micro_batches": args.gradient_accumulation_steps}
        is_auto = options.get("pipeline_schedule") == "auto"
        if is_auto:
            options["pipeline_schedule"] = None
        _engine.check_pipeline(config, json.dumps(options))

        ranks = init_distributed(use_cpu=args.use_cpu, timeout=args.ddp_timeout)
        check_options_match(ranks, args, layout)
        groups = {role: ranks.open_group(sets) for role, sets in layout.groups().items()}
        engine = _engine.Mesh(ranks.world, groups, json.dumps(options))
        if is_auto:
            chosen = engine.choose_schedule(config, json.dumps(args.engine_options() | model()))
            engine = _engine.Mesh(ranks.world, groups, json.dumps(options | {"pipeline_schedule": chosen}))
            notice(f"pipeline_schedule auto chose {chosen}, the fastest in simulation that fits memory")
        if ranks.launch.size > 1 and (options["offload"] or not ranks.on_gpus):
            _warn_about_threads(ranks)
        if layout.pipeline > 1:
            _warn_about_pipeline(engine, options)
        return cls(ranks, layout, engine)


def check_options_match(ranks: Ranks, args: TrainingConfig, layout: Layout) -> None:
    """Raises on all ranks if their options differ, and gives them all rank 0's output_dir."""
    shared = {
        name: value
        for name, value in args.honoured_values().items()
        if not name.startswith(_PER_RANK_OPTIONS)
    }
    ranks.require_same({"the trainer": args.kind, **shared, "the layout": dataclasses.asdict(layout)})
    args.output_dir = ranks.all_gather(args.output_dir, "comparing options")[0]


def _warn_about_threads(ranks: Ranks) -> None:
    if torch.get_num_threads() == 1 < (share := cores_per_rank(ranks.launch.local_size)):
        notice(f"each rank computes on one thread, as is torchrun's default: set OMP_NUM_THREADS={share}")


def _warn_about_pipeline(mesh: _engine.Mesh, options: Mapping[str, Any]) -> None:
    if options["micro_batches"] < mesh.min_micro_batches:
        notice(
            f"{mesh.schedule} needs {mesh.min_micro_batches} micro-batches, which is more than "
            "gradient_accumulation_steps, so each batch is split further, with empty micro-batches if "
            "needed"
        )
    if options["forward_backward_overlap_scheduler"] and not mesh.can_overlap:
        notice(
            f"forward_backward_overlap_scheduler has no effect in {mesh.schedule}, which never pairs a "
            "forward with a backward pass"
        )
    if options["best_unbalanced_scheduler"] and mesh.schedule != "interleaved":
        notice(f"best_unbalanced_scheduler has no effect in {mesh.schedule}, only in interleaved")
