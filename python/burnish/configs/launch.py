"""The options with which TRL's commands start several processes."""

from dataclasses import dataclass
from typing import Literal

from burnish.configs.accelerate import PRECISIONS
from burnish.configs.base import Options
from burnish.configs.declare import declarations, inert, inert_if, option
from burnish.configs.scripts import DataArguments

_NOT_FOR_TORCHRUN = ("num_processes", "accelerate_config", "multi_gpu")


@dataclass
class LaunchArguments(Options):
    """Options with which a training command has torchrun start several processes."""

    nproc_per_node: int | Literal["gpu", "auto"] | None = option(
        None, "Processes on each machine: a number, or gpu for one per GPU. Unset: 1."
    )
    nnodes: int = option(1, "Machines in the run.", also=["num_machines"])
    num_processes: int | None = option(None, "Processes on all machines, in place of nproc_per_node.")
    node_rank: int | None = option(None, "This machine's number, from 0.", also=["machine_rank"])
    master_addr: str | None = option(None, "The address of machine 0.", also=["main_process_ip"])
    master_port: int | None = option(None, "Its port.", also=["main_process_port"])
    rdzv_backend: str | None = option(None, "The rendezvous back end, such as c10d.")
    rdzv_endpoint: str | None = option(None, "The rendezvous endpoint, as host:port.")
    rdzv_id: str | None = option(None, "The rendezvous id, which all machines share.")
    max_restarts: int | None = option(None, "How many times the processes are restarted after a failure.")
    rdzv_conf: str | None = option(None, "More rendezvous settings, as key=value,key=value.")
    local_addr: str | None = option(None, "The address of this machine in the rendezvous.")
    log_dir: str | None = option(None, "The folder of torchrun's log files.")
    redirects: str | None = option(
        None, "The streams that go to the log files: 1 is stdout, 2 is stderr, and 3 is both."
    )
    tee: str | None = option(None, "The streams that go both to the log files and to the console.")
    local_ranks_filter: str | None = option(None, "The ranks whose output the console shows, such as 0,1.")
    accelerate_config: str | None = option(
        None,
        "Accelerate's launch file, or one of TRL's by name, such as zero3. It sets the processes and fsdp.",
        also=["config_file"],
    )
    multi_gpu: bool = option(False, "One process for each GPU, where no other option counts the processes.")

    standalone: bool = inert(False)
    monitor_interval: float | None = inert(None)
    start_method: str | None = inert(None)
    role: str | None = inert(None)
    same_network: bool = inert(False)
    mixed_precision: str | None = inert_if(
        None, "as no, bf16 or fp16", lambda name, _: name.lower() in PRECISIONS, "compute in float8"
    )
    dynamo_backend: str | None = inert(None)
    num_cpu_threads_per_process: int | None = inert(None)

    @property
    def counts_processes(self) -> bool:
        return any((self.nproc_per_node, self.num_processes, self.accelerate_config, self.multi_gpu))

    def torchrun_flags(self) -> list[str]:
        """Returns torchrun's flags, or an empty list if there is only one process."""
        values = {
            name: value
            for name, declared in declarations(LaunchArguments).items()
            if declared.help.honoured and name not in _NOT_FOR_TORCHRUN
            if (value := getattr(self, name)) is not None
        }
        if self.num_processes is not None:
            values["nproc_per_node"] = self.num_processes // self.nnodes
        elif self.multi_gpu:
            values.setdefault("nproc_per_node", "gpu")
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
    """The options of a training command, other than those of its trainer and its model."""

    def _problems(self) -> list[str]:
        return DataArguments._problems(self) + LaunchArguments._problems(self)
