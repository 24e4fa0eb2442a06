"""The keyword arguments that every trainer takes, and those of TRL's that none does."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from transformers import TrainerCallback

from burnish.configs.base import OptionsError, unknown_option


class CommonArguments(TypedDict, total=False):
    callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None
    peft_config: Any
    tokenizer: Any  # the older name of processing_class


OWN_LOSS = "losses are computed in the engine; see loss_type"
OWN_ROWS = "the engine orders and packs the rows; see train_sampling_strategy"
OWN_OPTIMIZER = "the engine runs AdamW and the schedule, which the config's options set"
_NO_LOGITS = "all the logits are never held at once; score trainer.generate's text in a callback"
ONE_TURN = "a completion is one turn, which the engine generates"
LACKING = {
    "data_collator": "batches are packed; use completion_only_loss, assistant_only_loss or a labels column",
    "compute_loss_func": OWN_LOSS,
    "compute_metrics": _NO_LOGITS,
    "preprocess_logits_for_metrics": _NO_LOGITS,
    "optimizers": OWN_OPTIMIZER,
    "optimizer_cls_and_kwargs": OWN_OPTIMIZER,
    "quantization_config": "models are not quantised; LoRA through peft_config also saves memory",
    "tools": ONE_TURN,
    "rollout_func": ONE_TURN,
    "environment_factory": ONE_TURN,
    "trial": "there is no hyperparameter search",
    "model_init": "there is no hyperparameter search",
}


def refuse(arguments: Mapping[str, Any], where: str) -> None:
    """Names each argument that is unknown, or that asks for something that is not built."""
    known = [*CommonArguments.__annotations__, "args", "train_dataset", "eval_dataset", "processing_class"]
    problems = [unknown_option(name, known, where) for name in arguments if name not in LACKING]
    problems += [
        f"{name} is not supported: {LACKING[name]}."
        for name, value in arguments.items()
        if name in LACKING and value not in (None, False, (None, None), [])
    ]
    if problems:
        raise OptionsError(*problems)
