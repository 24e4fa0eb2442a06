"""The options of a script or a command other than its trainer's: the model, adapter, data and rewards."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

import importlib.util
import re
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any, Literal

from burnish.configs.base import Options, OptionsError
from burnish.configs.declare import inert, option, refused, shared


@dataclass
class ModelConfig(Options):
    """The model to train, and its adapter."""

    model_name_or_path: str | None = option(None, "A hub id, or the folder of a model or an adapter.")
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    dtype: str | None = option(
        "float32",
        "The dtype of the saved weights. The bf16 option sets the compute dtype.",
        also=["torch_dtype"],
    )
    trust_remote_code: bool = shared(False, "As the trainer's option of this name.")
    use_peft: bool = option(False, "Train a LoRA adapter and leave the model's own weights as they are.")
    lora_r: int = option(16, "The adapter's rank.")
    lora_alpha: int = option(32, "The adapter's output is scaled by this over the rank.")
    lora_dropout: float = option(0.05, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | str | None = option(
        None, "Modules to adapt: names, a pattern or all-linear. Unset: PEFT's choice for the family."
    )
    lora_modules_to_save: list[str] | None = option(
        None, "Modules that are trained in full and are saved with the adapter."
    )
    lora_task_type: str = option("CAUSAL_LM", "PEFT's task type: SEQ_CLS for a reward model.")
    use_rslora: bool = option(False, "Scale by the square root of the rank instead.")

    lora_target_parameters: list[str] | None = option(
        None, "Parameters that get an adapter, such as stacks of experts."
    )
    use_dora: bool = option(False, "Train DoRA.")
    load_in_4bit: bool = option(False, "Quantise the frozen weights to 4 bits as they load, for QLoRA.")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The 4-bit format.")
    use_bnb_nested_quant: bool = option(False, "Quantise the scales too, which saves 0.4 bits a weight.")
    load_in_8bit: bool = refused(False, "have LLM.int8(): use load_in_4bit")
    attn_implementation: str | None = inert(None)
    bnb_4bit_quant_storage: str | None = inert(None)

    def without_effect(self) -> list[str]:
        formats = [] if self.load_in_4bit else ["bnb_4bit_quant_type", "use_bnb_nested_quant"]
        return super().without_effect() + [
            name for name in formats if getattr(self, name) != getattr(ModelConfig, name)
        ]

    def _normalize(self) -> None:
        if self.dtype is not None:
            self.dtype = str(self.dtype).removeprefix("torch.")
        # PEFT reads a string as a pattern for a module's full name, and a list as suffixes.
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
        None, "Maps Burnish's column names to the dataset's, as in prompt=question."
    )
    dataset_prompt_format: str | None = option(
        None, "Makes the prompt a user's message from columns: 'Solve {question}'."
    )
    dataset_prompt_words: int | None = option(
        None, "Keep only this many first words of each plain-text prompt."
    )
    ignore_bias_buffers: bool = inert(False)
    gradient_checkpointing_use_reentrant: bool = inert(False)

    def _problems(self) -> list[str]:
        if self.dataset_prompt_words is not None and self.dataset_prompt_words < 1:
            return [f"dataset_prompt_words must be at least 1, but is {self.dataset_prompt_words}."]
        return []


@dataclass
class DatasetConfig(Options):
    """One of a mixture's `datasets`. The first five options are those of `datasets.load_dataset`."""

    path: str = option("", "A hub id, a folder, a file, or a format such as json.")
    name: str | None = option(None, "The dataset's configuration, where it has several.")
    data_dir: str | None = option(None, "The folder of its files.")
    data_files: str | list[str] | dict[str, str] | None = option(None, "Its files, or those of each split.")
    split: str = option("train", "The split to take.")
    columns: list[str] | None = option(None, "The columns to keep. Unset: all.")
    fraction: float | None = option(
        None, "Its fraction of the mixture, in which no row is repeated. Unset: all its rows."
    )

    def _problems(self) -> list[str]:
        problems = [] if self.path else ["Each of datasets needs a path."]
        if (self.fraction or 0) < 0:
            problems.append(f"The fraction of {self.path} must be at least 0, but is {self.fraction}.")
        return problems


@dataclass
class DatasetMixtureConfig(Options):
    """Several datasets as one."""

    datasets: list[DatasetConfig] = option([], "The datasets to join, in place of dataset_name.")
    streaming: bool = option(False, "Read their rows as they are needed.")
    test_split_size: float | None = option(
        None, "Rows to hold out as the test split; below 1, a fraction. They are the same in every run."
    )

    def _normalize(self) -> None:
        entries: list[Any] = self.datasets if isinstance(self.datasets, list) else [self.datasets]
        self.datasets = [_as_dataset_config(entry) for entry in entries if entry is not None]

    def _problems(self) -> list[str]:
        fractions = [entry.fraction for entry in self.datasets if entry.fraction is not None]
        mistakes = {
            "Give a fraction to all of datasets, or to none.": 0 < len(fractions) < len(self.datasets),
            "The fractions of datasets are all 0.": fractions and not any(fractions),
            "A stream has no known length, so streaming allows no fraction and no test_split_size.": (
                self.streaming and (fractions or self.test_split_size is not None)
            ),
            "streaming and test_split_size apply to datasets, which is empty. For dataset_name, use "
            "dataset_streaming, and a slice such as train[90%:] as dataset_test_split.": (
                not self.datasets and (self.streaming or self.test_split_size is not None)
            ),
        }
        return [mistake for mistake, is_made in mistakes.items() if is_made]


@dataclass
class DataArguments(DatasetMixtureConfig, ScriptArguments):
    """The data of a command: one dataset, or a mixture."""

    def without_effect(self) -> list[str]:
        unused = ["dataset_name"] if self.datasets and self.dataset_name else []
        return super().without_effect() + unused

    def _problems(self) -> list[str]:
        return ScriptArguments._problems(self) + DatasetMixtureConfig._problems(self)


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
    """The reference of the dpo and kto commands."""

    ref_model_name_or_path: str | None = option(
        None, "The reference model. Unset: the initial model.", also=["ref_model"]
    )


def dataset_names(script: ScriptArguments) -> list[str]:
    """Returns the dataset names for a model card."""
    if not isinstance(script, DataArguments) or not script.datasets:
        return [script.dataset_name] if script.dataset_name else []
    # If a dataset has its own files, its path is only their format, such as json.
    return [
        each.path for each in script.datasets if "/" in each.path or not (each.data_files or each.data_dir)
    ]


def get_peft_config(model_args: ModelConfig) -> Any:
    """Returns a `LoraConfig`, or None without `use_peft`. Without PEFT it is a dict, which trainers take."""
    if (settings := lora_settings(model_args)) is None or not importlib.util.find_spec("peft"):
        return settings
    from peft import LoraConfig

    return LoraConfig(**settings)


def lora_settings(model_args: ModelConfig) -> dict[str, Any] | None:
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


def get_quantization_config(model_args: ModelConfig) -> Any:
    """Returns a `BitsAndBytesConfig` for a trainer, or None without `load_in_4bit`."""
    ModelConfig(load_in_8bit=model_args.load_in_8bit)
    if not model_args.load_in_4bit:
        return None
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=None if model_args.dtype == "auto" else model_args.dtype,
        bnb_4bit_quant_type=model_args.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=model_args.use_bnb_nested_quant,
        bnb_4bit_quant_storage=model_args.bnb_4bit_quant_storage,
    )


def get_kbit_device_map() -> None:
    """Returns None, since the trainer places the model itself."""


def _as_dataset_config(entry: Any) -> DatasetConfig:
    values = asdict(entry) if is_dataclass(entry) and not isinstance(entry, type) else entry
    if isinstance(values, str):
        return DatasetConfig(values)
    if not isinstance(values, dict):
        raise OptionsError(f"Each of datasets must be a path, or a mapping with one, but one is {entry!r}.")
    return DatasetConfig(**{str(name): value for name, value in values.items()})
