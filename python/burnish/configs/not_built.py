"""The names of TRL's that Burnish lacks. Each can be imported, and says what to use when it is called."""

from typing import Any, NoReturn

from burnish.errors import BurnishError

_BY_ADVICE = {
    "Use GRPOTrainer and GRPOConfig, which need no inference server": "AsyncGRPOTrainer AsyncGRPOConfig",
    "Use GRPOTrainer or RLOOTrainer, with the judge or reward model in reward_funcs": """
        OnlineDPOTrainer OnlineDPOConfig NashMDTrainer NashMDConfig XPOTrainer XPOConfig""",
    "Use DistillationTrainer and DistillationConfig": "GKDTrainer GKDConfig",
    "Use KTOTrainer, or DPOTrainer with loss_type bco_pair": "BCOTrainer BCOConfig",
    "Use PRIMETrainer, which learns a process reward model from outcomes": "PRMTrainer PRMConfig",
    "Give PPOTrainer the plain model, and it adds the value head": "AutoModelForCausalLMWithValueHead",
    "Average the weights of `model` in a callback's on_step_end": "BEMACallback",
    "Set log_completions, or call trainer.generate in a callback": "LogCompletionsCallback WeaveCallback",
    "Set sync_ref_model in the trainer's config": "SyncRefModelCallback",
    "Set packing in SFTConfig": "pack_dataset",
    "Give the trainer rows with `images`, and it places them in the messages": "prepare_multimodal_messages",
    "Give the trainer no data_collator, and it makes its own batches": """
        DataCollatorForVisionLanguageModeling DataCollatorForVisionPreference
        DataCollatorForVisionUnpairedPreference""",
    "Set assistant_only_loss, which finds the assistant's turns by itself": "get_training_chat_template",
    "Give GRPOTrainer its tools, and it checks the template and parses the calls": """
        add_response_schema supports_tool_calling""",
}
INSTEAD = {name: advice for advice, names in _BY_ADVICE.items() for name in names.split()}


def placeholder(name: str) -> type:
    """Returns a class, so that a script may also name it as a base or in an annotation."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise BurnishError(f"Burnish does not have TRL's {name}. {INSTEAD[name]}.")

    return type(name, (), {"__new__": refuse, "__module__": "burnish"})
