"""What scripts written for transformers ask of a trainer, beside training."""

from typing import Any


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

    def get_num_trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
