"""The options of a distributed run, and the config's properties that describe this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from burnish.configs.base import OptionsError
from burnish.configs.declare import option
from burnish.configs.pipelining import PipelineOptions
from burnish.configs.sharding import Sharding, read_sharding
from burnish.configs.values import timeout_problems
from burnish.ranks import current_launch


@dataclass(kw_only=True)
class ParallelOptions(PipelineOptions):
    """Options of a run on several devices."""

    fsdp: Literal[True, False] | str | list[str] | None = option(  # noqa: RUF009
        None,
        "Shard the models: true, or words from full_shard, shard_grad_op, hybrid_shard, hybrid_shard_zero2, "
        "no_shard and offload. Unset: every rank has the whole model.",
    )
    fsdp_config: dict[str, Any] | str | None = option(  # noqa: RUF009
        None,
        "A mapping or a JSON file, with reshard_after_forward, cpu_offload, activation_checkpointing or "
        "fsdp_size.",
    )
    no_sync: bool = option(False, "Keep whole gradients on each rank, and reduce them once a step.")
    ddp_timeout: int = option(1800, "Seconds after which a rank that does not answer ends the run.")

    @property
    def world_size(self) -> int:
        return current_launch().size

    @property
    def _replicas(self) -> int:
        return self.world_size // max(self.pipeline_parallel_degree, 1)

    @property
    def process_index(self) -> int:
        return current_launch().rank

    @property
    def local_process_index(self) -> int:
        return current_launch().local_rank

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """Lets the main process, of each machine if `local`, finish the block before the others enter it."""
        from burnish.ranks.collectives import init_distributed

        ranks = init_distributed(use_cpu=getattr(self, "use_cpu", False), timeout=self.ddp_timeout)
        is_first = (self.local_process_index if local else self.process_index) == 0
        with ranks.propagate_errors():
            if is_first:
                yield
            ranks.barrier(f"waiting for the first rank's {desc}")
            if not is_first:
                yield

    def sharding(self) -> Sharding:
        return read_sharding(self.fsdp, self.fsdp_config)

    def without_effect(self) -> list[str]:
        names = [*super().without_effect(), *self.sharding().without_effect]
        if self.pipeline_parallel_degree <= 1:
            names += ["virtual_pp_degree"] if self.virtual_pp_degree > 1 else []
            names += ["pipeline_schedule"] if self.pipeline_schedule else []
            names += [word for word in self.pipeline_words() if word not in names]
        return names

    def _problems(self) -> list[str]:
        problems: list[str] = []
        for read in (self.sharding, self.pipeline_options):
            try:
                read()
            except OptionsError as error:
                problems += error.problems
        return problems + timeout_problems(self.ddp_timeout)
