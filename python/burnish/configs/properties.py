"""The read-only properties of transformers' `TrainingArguments` that scripts use."""

import logging
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from burnish.ranks.launch import current_launch

if TYPE_CHECKING:
    import torch

# These are transformers' log levels. Its "passive" leaves the current level unchanged.
_LEVELS = {"detail": logging.DEBUG} | {
    name.lower(): level for name, level in logging.getLevelNamesMapping().items()
}


class ConfigProperties:
    use_cpu: bool
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    log_level: str
    log_level_replica: str
    log_on_each_node: bool

    @property
    def device(self) -> "torch.device":
        """The device on which this process trains."""
        import torch

        from burnish import _engine

        device = torch.device("cpu" if self.use_cpu else _engine.best_device())
        if device.type == "cuda":
            return torch.device("cuda", current_launch().local_rank % torch.cuda.device_count())
        return device

    @property
    def distributed_state(self) -> "DistributedState":
        return DistributedState(self)

    @property
    def n_gpu(self) -> int:
        return int(self.device.type != "cpu")

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size

    @property
    def should_log(self) -> bool:
        launch = current_launch()
        return (launch.local_rank if self.log_on_each_node else launch.rank) == 0

    def get_process_log_level(self) -> int:
        from transformers.utils.logging import get_verbosity

        return _LEVELS.get(self.log_level if self.should_log else self.log_level_replica, get_verbosity())


class DistributedState:
    """The part of accelerate's `PartialState` that scripts use through `args.distributed_state`."""

    def __init__(self, args: Any) -> None:
        launch = current_launch()
        self._args, self.num_processes, self.use_distributed = args, launch.size, launch.size > 1
        self.process_index, self.local_process_index = launch.rank, launch.local_rank
        self.is_main_process, self.is_local_main_process = launch.rank == 0, launch.local_rank == 0

    @property
    def device(self) -> "torch.device":
        return self._args.device  # type: ignore[no-any-return]

    @property
    def distributed_type(self) -> str:
        """This equals the member of accelerate's `DistributedType` that has the name."""
        if not self.use_distributed:
            return "NO"
        return "MULTI_CPU" if self.device.type == "cpu" else "MULTI_GPU"

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._args.main_process_first(local=False)  # type: ignore[no-any-return]

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return self._args.main_process_first(local=True)  # type: ignore[no-any-return]

    def wait_for_everyone(self) -> None:
        with self.main_process_first():
            pass

    def print(self, *values: object, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)
