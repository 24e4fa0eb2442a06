"""The options that a script or a command has beside its trainer's: which model, adapter, data and rewards."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

import re
from dataclasses import dataclass
from typing import Any

from burnish.configs.base import Options
from burnish.configs.declare import inert, option, refused


@dataclass
class ModelConfig(Options):
    """The model to train, and its adapter."""

    model_name_or_path: str | None = option(None, "A hub id, or the folder of a model or an adapter.")
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    dtype: str | None = option(
        "float32", "The dtype of the saved weights. bf16 sets that of the arithmetic.", also=["torch_dtype"]
    )
    trust_remote_code: bool = option(False, "As the trainer's option of this name.")
    use_peft: bool = option(False, "Train a LoRA adapter and leave the model's own weights as they are.")
    lora_r: int = option(16, "The adapter's rank.")
    lora_alpha: int = option(32, "The adapter's output is scaled by this over the rank.")
    lora_dropout: float = option(0.05, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | str | None = option(
        None, "Modules to adapt: names, a pattern or all-linear. Unset: PEFT's choice for the family."
    )
    lora_modules_to_save: list[str] | None = option(
        None, "Modules that train whole and are saved with the adapter."
    )
    lora_task_type: str = option("CAUSAL_LM", "PEFT's task type: SEQ_CLS for a reward model.")
    use_rslora: bool = option(False, "Scale by the square root of the rank instead.")

    lora_target_parameters: list[str] | None = refused(None, "adapt bare parameters")
    use_dora: bool = refused(False, "have DoRA")
    load_in_8bit: bool = refused(False, "quantize")
    load_in_4bit: bool = refused(False, "quantize")
    attn_implementation: str | None = inert(None)
    bnb_4bit_quant_type: str = inert("nf4")
    use_bnb_nested_quant: bool = inert(False)
    bnb_4bit_quant_storage: str | None = inert(None)

    def _normalize(self) -> None:
        if self.dtype is not None:
            self.dtype = str(self.dtype).removeprefix("torch.")
        # PEFT reads text as a pattern for a whole path, and a list as the ends of paths.
        match self.lora_target_modules:
            case str(target) | [str(target)]:
                self.lora_target_modules = [target] if re.fullmatch(r"[\w.]+", target) else target


@dataclass
class ScriptArguments(Options):
    """The data to train on."""

    dataset_name: str | None = option(None, "A hub id, a folder or a file.")
    dataset_config: str | None = option(None, "The dataset's configuration, where it has several.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    dataset_streaming: bool = option(False, "Read rows as they are needed. A stream needs max_steps.")
    eval_dataset_name: str | None = option(None, "Another dataset to evaluate on, such as a second file.")
    dataset_columns: dict[str, str] | None = option(
        None, "The column that holds each of ours, as prompt=question."
    )
    dataset_prompt_format: str | None = option(
        None, "Makes the prompt a user's message from columns: 'Solve {question}'."
    )
    dataset_prompt_words: int | None = option(
        None, "Keep only this many first words of each plain-text prompt."
    )
    ignore_bias_buffers: bool = inert(False)

    def _problems(self) -> list[str]:
        if self.dataset_prompt_words is not None and self.dataset_prompt_words < 1:
            return [f"dataset_prompt_words must be at least 1, but is {self.dataset_prompt_words}."]
        return []


@dataclass
class RewardArguments(Options):
    """The rewards of the grpo, rloo, ppo and prime commands."""

    reward_funcs: list[str] | None = option(
        None, "Each a built-in name, module.function, file.py:function or a classifier's id or folder."
    )
    reward_model_name_or_path: str | None = option(
        None, "A classifier whose score is a reward, ahead of reward_funcs."
    )


@dataclass
class ReferenceArguments(Options):
    """The reference of the dpo command."""

    ref_model_name_or_path: str | None = option(
        None, "The reference model. Unset: the model as it starts.", also=["ref_model"]
    )


def get_peft_config(model_args: ModelConfig) -> dict[str, Any] | None:
    """A trainer's `peft_config`, or None without `use_peft`."""
    if not model_args.use_peft:
        return None
    return {
        "task_type": model_args.lora_task_type,
        "r": model_args.lora_r,
        "lora_alpha": model_args.lora_alpha,
        "lora_dropout": model_args.lora_dropout,
        "target_modules": model_args.lora_target_modules,
        "target_parameters": model_args.lora_target_parameters,
        "modules_to_save": model_args.lora_modules_to_save,
        "use_rslora": model_args.use_rslora,
        "use_dora": model_args.use_dora,
    }


def get_quantization_config(model_args: ModelConfig) -> None:
    """None, for the scripts that ask: Burnish does not quantize, and says so if `model_args` want it."""
    ModelConfig(load_in_4bit=model_args.load_in_4bit, load_in_8bit=model_args.load_in_8bit)


def get_kbit_device_map() -> None:
    """None, for the scripts that ask: the trainer places the model."""
