"""Which ranks share what: the grid that a run's options make of a launch."""

from dataclasses import dataclass
from typing import Any, Self

from burnish.configs.parallel import ParallelOptions
from burnish.errors import BurnishError
from burnish.ranks.launch import Launch


@dataclass(frozen=True)
class Layout:
    """A rank's number is (pipeline rank * copies + copy) * shards + shard. `options` are the engine's."""

    pipeline: int
    copies: int
    shards: int
    options: dict[str, Any]

    @classmethod
    def of(cls, args: ParallelOptions, launch: Launch) -> Self:
        """Raises, naming the option to change, if the ranks do not divide."""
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
        """For each of a mesh's roles, the sets of ranks that act together in it."""
        replicas, shards, size = self.replicas, self.shards, self.pipeline * self.replicas
        stages = range(0, size, replicas)
        return {
            "shards": [range(first, first + shards) for first in range(0, size, shards)],
            "copies": [range(at + shard, at + replicas, shards) for at in stages for shard in range(shards)],
            "replicas": [range(first, first + replicas) for first in stages],
            "pipeline": [range(replica, size, replicas) for replica in range(replicas)],
            "ends": [range(replica, size, max(size - replicas, replicas)) for replica in range(replicas)],
        }
