"""What scripts written for transformers ask of a trainer, beside training."""

from dataclasses import dataclass
from typing import Any

from burnish.ranks.joining import Ranks


@dataclass
class Process:
    """What scripts ask of `trainer.accelerator`."""

    ranks: Ranks

    @property
    def is_main_process(self) -> bool:
        return self.ranks.is_first

    @property
    def is_local_main_process(self) -> bool:
        return self.ranks.launch.local_rank == 0

    @property
    def num_processes(self) -> int:
        return self.ranks.launch.size

    @property
    def process_index(self) -> int:
        return self.ranks.launch.rank

    def wait_for_everyone(self) -> None:
        self.ranks.meet("waiting for everyone")

    def print(self, *values: object, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def unwrap_model(self, model: Any) -> Any:
        return model


class TrainerHabits:
    processing_class: Any

    # Scripts test these to work round those libraries' wrappers, and no model is wrapped here.
    is_fsdp_enabled = is_deepspeed_enabled = False

    @property
    def model(self) -> Any:
        raise NotImplementedError

    @property
    def tokenizer(self) -> Any:
        """The older name of `processing_class`."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.processing_class = tokenizer

    def get_num_trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
