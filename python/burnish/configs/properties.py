"""The read-only properties of transformers' `TrainingArguments` that scripts use."""

import logging
from typing import TYPE_CHECKING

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
