"""The keyword arguments that every trainer takes, and those of TRL's that none does."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from transformers import TrainerCallback

from burnish.configs.base import OptionsError, unknown_option


class CommonArguments(TypedDict, total=False):
    callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None
    peft_config: Any
    tokenizer: Any  # the older name of processing_class


_OWN_LOSS = "losses are computed in the engine; see loss_type"
_OWN_ROWS = "the engine orders and packs the rows; see train_sampling_strategy"
_OWN_OPTIMIZER = "the engine runs AdamW and the schedule, which the config's options set"
_NO_LOGITS = "all the logits are never held at once; score trainer.generate's text in a callback"
_ONE_TURN = "a completion is one turn, which the engine generates"
LACKING = {
    "data_collator": "batches are packed; use completion_only_loss, assistant_only_loss or a labels column",
    "compute_loss_func": _OWN_LOSS,
    "compute_metrics": _NO_LOGITS,
    "preprocess_logits_for_metrics": _NO_LOGITS,
    "optimizers": _OWN_OPTIMIZER,
    "optimizer_cls_and_kwargs": _OWN_OPTIMIZER,
    "quantization_config": "models are not quantised; LoRA through peft_config also saves memory",
    "tools": _ONE_TURN,
    "rollout_func": _ONE_TURN,
    "environment_factory": _ONE_TURN,
    "trial": "there is no hyperparameter search",
    "model_init": "there is no hyperparameter search",
}
# Methods of TRL's trainers that subclasses replace, and that nothing here would call.
UNCALLED = {
    **dict.fromkeys(("compute_loss", "_compute_loss", "training_step", "prediction_step"), _OWN_LOSS),
    **dict.fromkeys(("dpo_loss", "concatenated_forward", "get_batch_loss_metrics"), _OWN_LOSS),
    **dict.fromkeys(
        ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"), _OWN_OPTIMIZER
    ),
    **dict.fromkeys(("get_train_dataloader", "get_eval_dataloader", "_get_train_sampler"), _OWN_ROWS),
    **dict.fromkeys(("_prepare_dataset", "_prepare_inputs", "tokenize_row"), _OWN_ROWS),
    **dict.fromkeys(("_generate", "_generate_single_turn", "_generate_and_score_completions"), _ONE_TURN),
    "_calculate_rewards": "rewards come from reward_funcs alone",
    "evaluation_loop": _NO_LOGITS,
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


def refuse_overrides(trainer: type) -> None:
    """A subclass that replaces one of those would otherwise train as if it did not."""
    if problems := [
        f"{trainer.__name__}.{name} would never be called: {why}."
        for name, why in UNCALLED.items()
        if hasattr(trainer, name)
    ]:
        raise OptionsError(*problems)
