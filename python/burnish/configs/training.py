"""The options that every trainer shares."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from burnish.configs.accelerate import environment_options
from burnish.configs.accelerator_config import AcceleratorConfig, as_mapping
from burnish.configs.base import Options, OptionsError
from burnish.configs.compatibility import TrainerCompatibility
from burnish.configs.declare import Use, declarations, default_of, engine, option, other_names
from burnish.configs.parallel import ParallelOptions
from burnish.configs.properties import ConfigProperties
from burnish.configs.values import as_switch, parse_bytes
from burnish.errors import BurnishError

# TRL's configs fill these in by themselves, and none of them can change the result.
_FILLED_IN_BY_TRL = (
    "activation_checkpointing",
    "dataloader_pin_memory",
    "debug",
    "pad_to_multiple_of",
)
# TRL's configs give themselves these attributes in addition to their fields.
_DERIVED_BY_TRL = ("distributed_state", "deepspeed_plugin", "fsdp_plugin_args", "mixed_precision")
_SIZES = ("memory_budget", "device_memory")
# The engine's optimizers, each with transformers' other names for it. Paging changes no arithmetic.
OPTIMIZERS = {
    "adamw_torch_fused": (
        *("adamw_torch", "adamw_torch_xla", "adamw_torch_npu_fused"),
        *("adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"),
    ),
    "adamw_8bit": ("adamw_bnb_8bit", "paged_adamw_8bit"),
    "muon": (),
}
# These run in Python. Each has its class's name in torch.optim or transformers.
TORCH_OPTIMIZERS = {"sgd": "SGD", "adagrad": "Adagrad", "rmsprop": "RMSprop", "adafactor": "Adafactor"}


@dataclass
class TrainingConfig(ParallelOptions, TrainerCompatibility, ConfigProperties):
    """Options of every trainer."""

    kind: ClassVar[str]
    usual_metric: ClassVar[str] = "loss"  # This is the default metric_for_best_model.

    output_dir: str = option("trainer_output", "Folder for the model, its checkpoints and metrics.jsonl.")

    num_train_epochs: float = engine(3.0, "Passes over the training rows.")
    max_steps: int = engine(
        -1, "If positive, the number of steps, in place of num_train_epochs. A stream needs it."
    )
    per_device_train_batch_size: int = engine(8, "Rows in a batch; completions, in an RL trainer.")
    gradient_accumulation_steps: int = engine(
        1, "Batches in a step, and a pipeline's micro-batches. Otherwise memory does not depend on the split."
    )
    accelerator_config: dict[str, Any] | str | None = option(
        None,
        "Accelerate's settings, as a mapping or a JSON file. The num_steps of gradient_accumulation_kwargs "
        "sets gradient_accumulation_steps. use_seedable_sampler=false is refused, and so is split_batches "
        "with several replicas. The rest has no effect.",
    )
    dataloader_drop_last: bool = engine(False, "Leave out an epoch's last batch if it is short.")
    train_sampling_strategy: str = engine(
        "random", "Order of the rows: random, sequential or group_by_length."
    )
    group_by_length: bool = option(False, "The older way to set train_sampling_strategy to group_by_length.")
    length_column_name: str = option(
        "length", "With group_by_length, a column of each row's number of tokens. Another number is refused."
    )
    seed: int = engine(
        42, "Seeds new weights, sampling, dropout and, without data_seed, the order of the rows."
    )
    data_seed: int | None = engine(None, "Seeds the order of the rows.")

    learning_rate: float = engine(5e-5, "The schedule's peak learning rate.", group="schedule")
    lr_scheduler_type: str = engine(
        "linear", "Any of transformers' schedules but greedy, such as cosine or constant.", group="schedule"
    )
    lr_scheduler_kwargs: dict[str, Any] | None = engine(
        None, "The schedule's own arguments, such as min_lr.", group="schedule"
    )
    warmup_steps: float = engine(0, "Steps of warm-up; below 1, a fraction of all steps.", group="schedule")
    warmup_ratio: float | None = option(None, "Warm-up as a fraction of all steps, where warmup_steps is 0.")
    optim: str = engine(
        "adamw_torch_fused",
        "The optimizer: adamw_torch or adamw_8bit, by any of transformers' names for them, or muon. Without "
        "sharding, also sgd, adagrad, rmsprop or adafactor.",
        group="optimizer",
    )
    adam_beta1: float = engine(0.9, "Decay of AdamW's mean gradient.", group="optimizer")
    adam_beta2: float = engine(0.999, "Decay of AdamW's mean squared gradient.", group="optimizer")
    adam_epsilon: float = engine(1e-8, "Added to the denominator of AdamW's update.", group="optimizer")
    weight_decay: float = engine(
        0.0, "Decoupled decay of all weights but biases and norms.", group="optimizer"
    )
    max_grad_norm: float | None = engine(
        1.0, "Gradients are clipped to this norm; 0 or None turns clipping off.", group="optimizer"
    )

    use_cpu: bool = option(False, "Train on the CPU even where there is a GPU.", also=["no_cuda"])
    bf16: bool | None = option(
        None, "Compute in bfloat16 over float32 weights. Unset: where the hardware has it."
    )
    fp16: bool = option(False, "On a GPU, compute in float16 over float32 weights, with loss scaling.")
    bf16_stochastic_round: bool = option(
        False,
        "Train the bfloat16 weights with stochastic rounding, and keep no float32 copy. It implies bf16.",
    )
    tf32: bool | None = engine(None, "Let a GPU multiply float32 matrices in TensorFloat-32.")
    full_determinism: bool = engine(
        False, "On a GPU, use torch's deterministic algorithms during the run, so that it repeats exactly."
    )
    use_fused_kernels: bool = option(
        True, "False runs each operator's plain ATen definition in place of its fused kernel."
    )
    activation_checkpointing: bool | None = engine(
        None,
        "Recompute activations in every layer, or in none. Unset: in as many as memory demands.",
        also=["gradient_checkpointing"],
        group="memory",
    )
    activation_offloading: bool = engine(
        False,
        "Recompute every layer, and keep their inputs on the host. False: only if memory demands it.",
        group="memory",
    )
    micro_batch_tokens: int | None = engine(
        None,
        "The maximum number of tokens in one pass through the model. Unset: as memory allows.",
        group="memory",
    )
    memory_budget: int | str | None = engine(
        None, "Memory to plan for, in bytes or as 12GiB. Unset: what is free.", group="memory"
    )
    device_memory: int | str | None = engine(
        None,
        "With dry_run, plan for a GPU with this much memory, such as 24GiB, from the model's config alone.",
        group="memory",
    )
    model_init_kwargs: dict[str, Any] | None = option(
        None, "Arguments for loading a model by name, such as revision.", secret=True
    )
    trust_remote_code: bool = option(False, "Let the model and its tokenizer run their own code.")
    model_impl: Literal["auto", "burnish", "transformers"] = option(
        "auto",
        "Which code runs the model: burnish is the native path, and transformers the general one. "
        "auto takes the native path if that computes the model exactly.",
    )
    freeze_vision_tower: bool = option(False, "Leave the image encoder of a vision-language model as it is.")
    neftune_noise_alpha: float | None = option(
        None, "The size of NEFTune's noise on the embeddings in training. It needs the general path."
    )
    router_aux_loss_coef: float | None = option(
        None, "The weight of the experts' balance loss in the trainers that have one. Unset: the model's own."
    )

    remove_unused_columns: bool = option(True, "Give a data_collator only the columns of tokens.")

    logging_strategy: str = engine("steps", "When to log: no, steps or epoch.")
    logging_steps: float = engine(10, "Steps between logs; below 1, a fraction of all steps.")
    logging_first_step: bool = engine(False, "Also log the first step.")
    disable_tqdm: bool | None = option(None, "Show no progress bar.")
    profile: bool = option(False, "Write where the time goes to trace.json in output_dir.")
    report_to: list[str] | str | None = option(
        "none", "transformers' trackers to log to, such as tensorboard."
    )
    run_name: str | None = option(None, "The run's name in trackers.")
    project: str = option("huggingface", "The project's name in Trackio.")
    trackio_space_id: str | None = option(None, "The Space that Trackio logs to.")
    trackio_bucket_id: str | None = option(None, "The bucket that Trackio keeps its data in.")
    trackio_static_space_id: Literal[False] | str | None = option(
        None, "The static Space that Trackio publishes."
    )

    push_to_hub: bool = option(False, "Upload the model to the hub whenever it is saved.")
    hub_model_id: str | None = option(None, "The repository to upload to. Unset: the name of output_dir.")
    hub_revision: str | None = option(
        None, "The repository's branch, which is created if needed. Unset: main."
    )
    hub_token: str | None = option(
        None, "A token that may write to the repository. Unset: the one from `hf auth login`.", secret=True
    )
    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"] = option(
        "every_save",
        "What is uploaded at each checkpoint: nothing (end), the model (every_save), or also the "
        "checkpoint, as last-checkpoint (checkpoint) or under its own name (all_checkpoints).",
    )
    hub_always_push: bool = option(False, "Upload a checkpoint even if the previous upload has not finished.")
    hub_private_repo: bool | None = option(None, "Whether a new repository or Space on the hub is private.")

    eval_strategy: str = engine("no", "When to evaluate: no, steps or epoch.", also=["evaluation_strategy"])
    eval_steps: float | None = engine(
        None, "Steps between evaluations; below 1, a fraction. Unset: logging_steps."
    )
    eval_delay: float = engine(0, "Steps, or epochs, before the first evaluation.")
    eval_on_start: bool = engine(False, "Also evaluate before the first step.")
    do_eval: bool = option(False, "Make a command evaluate after training. An eval_strategy turns it on.")
    per_device_eval_batch_size: int = engine(8, "Rows in a batch of evaluation.")
    prediction_loss_only: bool = option(False, "Evaluate without calling compute_metrics.")
    batch_eval_metrics: bool = option(
        False, "Call compute_metrics on each batch, with compute_result on the last."
    )
    eval_do_concat_batches: bool = option(True, "Give compute_metrics padded arrays, not lists of batches.")
    include_for_metrics: list[str] = option([], "What else compute_metrics gets: inputs, loss.")
    metric_for_best_model: str | None = option(
        None,
        "The metric that picks the best checkpoint, and that a plateau schedule watches. Unset: loss, or "
        "reward for the best checkpoint of an RL trainer.",
    )
    greater_is_better: bool | None = option(
        None, "Whether a higher value of that metric is better. Unset: true unless it is a loss."
    )

    save_strategy: str = engine(
        "steps",
        "When to save a checkpoint: no, steps, epoch, or best (after each evaluation that is the best "
        "so far).",
    )
    save_steps: float = engine(500, "Steps between checkpoints; below 1, a fraction of all steps.")
    save_total_limit: int | None = option(
        None, "Keep only this many checkpoints. The newest and the best always stay."
    )
    save_only_model: bool = option(
        False,
        "Save checkpoints without the state that resuming needs, except after a stop signal or an error.",
    )
    load_best_model_at_end: bool = option(
        False, "Save each step that evaluates best so far, and end with the best one's weights."
    )
    resume_from_checkpoint: Literal[True, False] | str | None = option(
        None, "A checkpoint's folder to resume from, or true for the newest valid one in output_dir, if any."
    )
    allow_dataset_change: bool = option(
        False, "Resume at the checkpoint's position in the data even if the rows or their tokens differ."
    )
    overwrite_output_dir: bool = option(
        False,
        "Move the run that output_dir holds to its previous-runs folder, unless it is still training.",
    )
    dry_run: bool = option(
        False, "Show the first rows as tokens, and the memory plan; then exit without training."
    )
    save_merged_model: bool = option(False, "With LoRA, save a full model with the adapter merged in.")

    @property
    def saves_best(self) -> bool:
        return self.load_best_model_at_end or self.save_strategy == "best"

    @property
    def optimizer_name(self) -> str | None:
        """The engine's name for `optim`, or None if it has no such optimizer."""
        return next((name for name, others in OPTIMIZERS.items() if self.optim in (name, *others)), None)

    def engine_options(self) -> dict[str, Any]:
        """Returns the options that the engine reads, as JSON values."""
        self._check()
        options = self._engine_values()
        options["max_grad_norm"] = self.max_grad_norm or 0.0
        if self.save_strategy == "best":
            options["save_strategy"] = "no"  # The trainer asks for each save.
        if self.warmup_ratio and not self.warmup_steps:
            # The engine would read exactly 1 as one step.
            options["warmup_steps"] = min(self.warmup_ratio, math.nextafter(1, 0))
        if self.train_sampling_strategy == "batch_rebalance":
            options["train_sampling_strategy"] = "random"  # That strategy also draws random batches.
        if self.group_by_length:
            options["train_sampling_strategy"] = "group_by_length"
        if self.sharding().activation_checkpointing:
            options["activation_checkpointing"] = True
        options["optim"] = self.optimizer_name or TrainingConfig.optim  # That stands in for PyTorch's.
        for name in _SIZES:
            if options[name] is not None:
                options[name] = parse_bytes(options[name])
        return options

    @classmethod
    def adopt(cls, config: object) -> Self:
        """Returns `config` if it has this class, the defaults for None, or a converted copy of TRL's."""
        if config is None or isinstance(config, cls):
            return config or cls()
        if isinstance(config, Options | type) or not dataclasses.is_dataclass(config):
            raise BurnishError(f"args must be a {cls.__name__}, but is a {type(config).__name__}.")
        ours, theirs = declarations(cls), _library_fields(type(config))
        values, extras = {}, {}
        for field in dataclasses.fields(config):
            name, value = field.name, getattr(config, field.name)
            if not field.init or name in _FILLED_IN_BY_TRL or (name in theirs and name in other_names(cls)):
                continue
            if name not in ours and name not in theirs:
                extras[name] = value
            elif value != default_of(field) or (name in ours and ours[name].help.use is not Use.INERT):
                values[name] = value
        if getattr(config, "activation_checkpointing", None) is False:
            values["activation_checkpointing"] = False
        if values.get("generation_batch_size"):
            values["steps_per_generation"] = None  # TRL derives each from the other.
        adopted = cls(**values)
        vars(adopted).update(extras)
        fields = {field.name for field in dataclasses.fields(config)}
        for name, value in own_attributes(config).items():
            if name not in fields:  # A script has assigned it after construction.
                setattr(adopted, name, value)
        vars(adopted)["_adopted_from"] = config  # trainers/changes.py applies later changes to it.
        return adopted

    def without_effect(self) -> list[str]:
        return super().without_effect() + AcceleratorConfig.read(self.accelerator_config).without_effect()

    def _normalize(self) -> None:
        self.accelerator_config = as_mapping(self.accelerator_config)
        for name in ("logging_strategy", "eval_strategy", "save_strategy"):
            # YAML has several spellings of this value.
            if str(getattr(self, name)).lower() in ("false", "off", "no"):
                setattr(self, name, "no")
        if isinstance(self.output_dir, str | os.PathLike | None):
            self.output_dir = os.path.expanduser(self.output_dir or TrainingConfig.output_dir)
        self.resume_from_checkpoint = as_switch(self.resume_from_checkpoint)
        if self.eval_strategy in ("steps", "epoch"):
            self.do_eval = True
        trackers = self.report_to if isinstance(self.report_to, list | tuple) else [self.report_to]
        self.report_to = [tracker for tracker in trackers if tracker and tracker != "none"]

    def _problems(self) -> list[str]:
        problems = super()._problems()
        try:
            accelerator = AcceleratorConfig.read(self.accelerator_config)
            problems += accelerator.problems(self._replicas)
            problems += self._apply(accelerator.options(), "accelerator_config")
            problems += self._apply(environment_options(os.environ), "`accelerate launch`")
        except OptionsError as error:
            problems += error.problems
        if self.optimizer_name is None and self.optim not in TORCH_OPTIMIZERS:
            problems.append(
                f"optim is {self.optim!r}, but Burnish has only adamw_torch, adamw_8bit, muon, "
                f"{', '.join(TORCH_OPTIMIZERS)}. Give another's class in optimizer_cls_and_kwargs."
            )
        if (self.router_aux_loss_coef or 0) < 0:
            problems.append(f"router_aux_loss_coef must be at least 0, but is {self.router_aux_loss_coef}.")
        if self.bf16 and self.fp16:
            problems.append("bf16 and fp16 are both set. Choose one.")
        if self.bf16_stochastic_round and (self.bf16 is False or self.fp16 or self.optim == "muon"):
            problems.append("bf16_stochastic_round needs bf16 and AdamW.")
        if self.device_memory is not None and not self.dry_run:
            problems.append("device_memory is only for dry_run. To limit a run's memory, set memory_budget.")
        if self.save_strategy not in ("no", "steps", "epoch", "best"):
            problems.append(f"save_strategy must be no, steps, epoch or best, but is {self.save_strategy!r}.")
        if not 0 <= (self.warmup_ratio or 0) <= 1:
            problems.append(f"warmup_ratio must be between 0 and 1, but is {self.warmup_ratio}.")
        for name in _SIZES:
            try:
                size = parse_bytes(getattr(self, name) or 0)
            except ValueError as error:
                problems.append(f"{name} {error}.")
                continue
            if name == "device_memory" and 0 < size < 2**30:
                problems.append(f"device_memory is {size} bytes. Give it with a unit, as in 24GiB.")
        return list(dict.fromkeys(problems))

    def _apply(self, implied: dict[str, Any], source: str) -> list[str]:
        """Sets the options that are at their default to what is implied. Returns the conflicts."""
        conflicts = []
        for name in ("use_cpu", "gradient_accumulation_steps", "max_grad_norm"):
            value = getattr(self, name)
            if name in implied and value in (getattr(TrainingConfig, name), implied[name]):
                setattr(self, name, implied[name])
            elif name in implied:
                conflicts.append(
                    f"{name} is {value}, but {source} sets it to {implied[name]}. Give only one."
                )
        return conflicts


def own_attributes(config: object) -> dict[str, Any]:
    """Returns the fields of a TRL config, and whatever else a script has assigned to it."""
    return {
        name: value for name, value in vars(config).items() if name[0] != "_" and name not in _DERIVED_BY_TRL
    }


def _library_fields(cls: type) -> set[str]:
    """Returns the fields that TRL or transformers declare, without those of a user's subclass."""
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in ("trl", "transformers")]
    return {name for base in bases for name in getattr(base, "__dataclass_fields__", ())}
