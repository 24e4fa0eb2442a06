"""The options with which TRL's commands start several processes."""

from dataclasses import dataclass
from typing import Literal

from burnish.configs.base import Options
from burnish.configs.declare import declarations, inert, option, refused
from burnish.configs.scripts import DataArguments

_ACCELERATE = "start through Accelerate: nproc_per_node, fsdp and bf16 say the same"


@dataclass
class LaunchArguments(Options):
    """Given more than one process, a training command has torchrun start them."""

    nproc_per_node: int | Literal["gpu", "auto"] | None = option(
        None, "Processes on each machine: a number, or gpu for one a GPU. Unset: 1."
    )
    nnodes: int = option(1, "Machines in the run.", also=["num_machines"])
    num_processes: int | None = option(None, "Processes on all machines, in place of nproc_per_node.")
    node_rank: int | None = option(None, "This machine's number, from 0.", also=["machine_rank"])
    master_addr: str | None = option(None, "The address of machine 0.", also=["main_process_ip"])
    master_port: int | None = option(None, "Its port.", also=["main_process_port"])
    rdzv_backend: str | None = option(None, "Another way for the machines to meet, such as c10d.")
    rdzv_endpoint: str | None = option(None, "Where they then meet, as host:port.")
    rdzv_id: str | None = option(None, "The name under which they meet.")
    max_restarts: int | None = option(None, "Times that the processes are started again after a failure.")

    accelerate_config: str | None = refused(None, _ACCELERATE)
    config_file: str | None = refused(None, _ACCELERATE)
    mixed_precision: str | None = refused(None, _ACCELERATE)
    standalone: bool = inert(False)
    multi_gpu: bool = inert(False)

    def torchrun_flags(self) -> list[str]:
        """None are needed for one process."""
        honoured = [
            name for name, declared in declarations(LaunchArguments).items() if declared.help.honoured
        ]
        values = {name: getattr(self, name) for name in honoured if getattr(self, name) is not None}
        if self.num_processes is not None:
            values["nproc_per_node"] = values.pop("num_processes") // self.nnodes
        if values.get("nproc_per_node", 1) == self.nnodes == 1:
            return []
        return [f"--{name}={value}" for name, value in values.items()]

    def _problems(self) -> list[str]:
        counts = {name: getattr(self, name) for name in ("nproc_per_node", "nnodes", "num_processes")}
        if few := [name for name, count in counts.items() if isinstance(count, int) and count < 1]:
            return [f"{name} must be at least 1, but is {counts[name]}." for name in few]
        if self.num_processes is not None and self.nproc_per_node is not None:
            return ["num_processes and nproc_per_node both count the processes. Give only one."]
        if (self.num_processes or 0) % self.nnodes:
            return [
                f"num_processes is {self.num_processes}, which {self.nnodes} machines cannot share evenly."
            ]
        return []


@dataclass
class CommandArguments(LaunchArguments, DataArguments):
    """What a training command takes beside its trainer's and its model's options."""

    def _problems(self) -> list[str]:
        return DataArguments._problems(self) + LaunchArguments._problems(self)
