"""What scripts written for transformers read from a config, beside its options."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from burnish.ranks.launch import current_launch

if TYPE_CHECKING:
    import torch

# transformers' levels, in which passive leaves its own as it is.
_LEVELS = {"detail": logging.DEBUG} | {
    name.lower(): level for name, level in logging.getLevelNamesMapping().items()
}


class ConfigHabits:
    use_cpu: bool
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    log_level: str
    log_level_replica: str
    log_on_each_node: bool
    ddp_timeout: int

    @property
    def device(self) -> "torch.device":
        """Where this process trains."""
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
        return _is_first(local=self.log_on_each_node)

    def get_process_log_level(self) -> int:
        from transformers.utils.logging import get_verbosity

        return _LEVELS.get(self.log_level if self.should_log else self.log_level_replica, get_verbosity())

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """The first rank, of each machine if `local`, leaves the block before the others enter it."""
        is_first = _is_first(local=local)
        if not is_first:
            self._meet(desc)
        yield
        if is_first:
            self._meet(desc)

    def _meet(self, work: str) -> None:
        if current_launch().size > 1:
            from burnish.ranks.joining import join

            ranks = join(use_cpu=self.use_cpu, timeout=self.ddp_timeout)
            ranks.together(f"waiting for the first rank's {work}", lambda: None)


def _is_first(*, local: bool) -> bool:
    launch = current_launch()
    return (launch.local_rank if local else launch.rank) == 0
