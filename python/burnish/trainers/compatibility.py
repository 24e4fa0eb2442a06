"""The arguments, attributes and overrides of TRL's trainers, each of which is honoured or refused."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from transformers import TrainerCallback

from burnish.configs import TrainingConfig
from burnish.configs.base import OptionsError, unknown_option
from burnish.errors import BurnishError
from burnish.ranks.collectives import Ranks

_ENGINE_LOSS = "the engine runs the step; see docs/customizing.md for a loss of your own"
_ENGINE_BATCHES = "the engine orders and packs the rows; see train_sampling_strategy and data_collator"
_ENGINE_OPTIMIZER = "the engine clips the gradients; for an optimizer of your own, override create_optimizer"
UNSUPPORTED_ARGUMENTS = {
    "trial": "there is no hyperparameter search",
    "model_init": "there is no hyperparameter search",
}
# These members of TRL's and transformers' trainers, older ones included, are never used here. They are
# grouped by the reason. A test checks that every other member of the installed TRL is honoured or cannot
# change the result.
_UNUSED_BY_REASON = {
    _ENGINE_LOSS: """
        _compute_loss compute_liger_loss training_step prediction_step dpo_loss
        kto_loss _compute_kl_logps calculate_KL odds_ratio_loss cpo_loss aux_loss_coef store_metrics
        concatenated_forward concatenated_inputs get_batch_loss_metrics get_batch_logps
        compute_ref_log_probs _precompute_ref_logps _get_per_token_logps
        _get_per_token_logps_and_entropies _get_last_hidden_state get_gamma_weights
        get_high_entropy_mask get_off_policy_mask null_ref_context _get_num_items_in_batch
        label_smoother _loss_shifts_labels
        compute_loss_context_manager autocast_smart_context_manager aux_loss_enabled""",
    _ENGINE_OPTIMIZER: """
        get_optimizer_cls_and_kwargs _clip_grad_norm _get_grad_norm _get_learning_rate
        _mixed_mesh_grad_norm""",
    _ENGINE_BATCHES: """
        get_train_dataloader get_eval_dataloader get_test_dataloader get_resumed_dataloader
        _get_dataloader _get_train_sampler _get_eval_sampler get_batch_samples _prepare_dataset
        _prepare_packed_dataloader _prepare_non_packed_dataloader _prepare_inputs _prepare_input
        _prepare_context_parallel_inputs tokenize_row process_row _tokenize_prompts
        build_tokenized_answer
        _remove_unused_columns _get_collator_with_removed_columns _train_batch_size num_examples
        get_total_train_batch_size set_initial_training_values chat_template _skip_prepare_dataset""",
    "the engine generates; give tools, an environment_factory or a rollout_func to the constructor": """
        _generate _generate_single_turn _generate_and_score_completions _tool_call_loop
        _get_tool_suffix_ids generate_completions environment_factories eos_token_ids
        vllm_generation""",
    "give it to the constructor": "formatting_func",
    "rewards come from reward_funcs alone": "_calculate_rewards reward_func_names",
    "the engine runs the loop; use a callback": """
        _inner_training_loop _run_epoch _prepare_for_training _init_training_state _finalize_training
        _maybe_log_save_evaluate _evaluate evaluation_loop prediction_loop _determine_best_metric
        _wrap_model model_wrapped deepspeed call_model_init create_accelerator_and_postprocess
        _build_accelerator_args _sync_replicated_trainable_parameters _defer_fsdp_gradient_reduction""",
    "the engine writes and reads checkpoints; use a callback's on_save": """
        _save _save_checkpoint _save_optimizer_and_scheduler _save_rng_state _save_scaler
        _tune_save_checkpoint _rotate_checkpoints _get_output_dir _push_from_checkpoint
        _load_from_checkpoint _load_best_model _load_optimizer_and_scheduler _load_rng_state
        _load_scaler _load_callback_state init_hf_repo""",
}
UNUSED = UNSUPPORTED_ARGUMENTS | {
    name: why for why, names in _UNUSED_BY_REASON.items() for name in names.split()
}
# TRL's trainers copy these options to attributes. Here the attributes read and write the option itself.
_SAME_NAME = """
    beta temperature top_k top_p min_p repetition_penalty max_completion_length max_prompt_length
    max_length num_generations num_generations_eval num_iterations epsilon epsilon_high loss_type
    loss_weights label_smoothing scale_rewards importance_sampling_level multi_objective_aggregation
    entropy_coef mask_truncated_completions reward_weights normalize_advantages reward_clip_range
    shuffle_dataset chat_template_kwargs generation_kwargs completion_only_loss log_completions
    num_completions_to_print ld_alpha use_weighting f_divergence_type top_entropy_quantile
    off_policy_mask_threshold max_tool_calling_iterations use_adaptive_entropy neftune_noise_alpha
    router_aux_loss_coef f_alpha_divergence_coef desirable_weight undesirable_weight cpo_alpha simpo_gamma
    alpha"""
OPTION_ATTRIBUTES = {name: name for name in _SAME_NAME.split()} | {
    "epsilon_low": "epsilon",
    "loss_types": "loss_type",
    "precompute_ref_logps": "precompute_ref_log_probs",
}
# These cannot be replaced once the constructor has used them.
FIXED = (
    "processing_class",
    "_tokenizer",
    "ref_model",
    "reward_model",
    "accelerator",
    "tools",
    "environments",
    "rollout_func",
    "environment_factory",
    "policy_loss",
    "teacher_model",
)
GENERATION_OPTIONS = {"max_new_tokens": "max_completion_length"} | {
    name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
}


class CommonArguments(TypedDict, total=False):
    callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None
    peft_config: Any
    quantization_config: Any
    tokenizer: Any  # This is the older name of processing_class.
    optimizers: tuple[Any, Any]
    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None
    compute_loss_func: Any
    compute_metrics: Any
    preprocess_logits_for_metrics: Any


def refuse_arguments(arguments: Mapping[str, Any], where: str) -> None:
    """Raises one error that names every argument that is unknown or not supported."""
    known = [*CommonArguments.__annotations__, "args", "train_dataset", "eval_dataset", "processing_class"]
    problems = [unknown_option(name, known, where) for name in arguments if name not in UNSUPPORTED_ARGUMENTS]
    problems += [
        f"{name} is not supported: {UNSUPPORTED_ARGUMENTS[name]}."
        for name, value in arguments.items()
        if name in UNSUPPORTED_ARGUMENTS and value not in (None, False, (None, None), [])
    ]
    if problems:
        raise OptionsError(*problems)


class CheckedAttributes:
    """Gives a trainer TRL's attributes for options, and refuses an assignment that would have no effect."""

    _is_constructed = False

    # These methods are hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if option := self._option_for_attribute(name):
                if option == "router_aux_loss_coef" and self.args.router_aux_loss_coef is None:
                    return getattr(self._models.policy.source.text_config, option, None) or 0.0
                return getattr(self.args, option)
            if name in UNUSED:
                raise AttributeError(f"Burnish's trainers have no {name}: {UNUSED[name]}.")
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            if option := self._option_for_attribute(name):
                value = value.tolist() if hasattr(value, "tolist") else value
                if option == "reward_weights" and value is not None and self._is_constructed:
                    self.reward_weights[:] = value
                else:
                    setattr(self.args, option, value)
                vars(self).pop(name, None)
                return
            if name in UNUSED and value is not None:
                raise BurnishError(f"trainer.{name} would never be used: {UNUSED[name]}.")
            if name in FIXED and self._is_constructed and value is not getattr(self, name, value):
                raise BurnishError(f"trainer.{name} cannot be replaced: give it to the constructor.")
            object.__setattr__(self, name, value)

    def _option_for_attribute(self, name: str) -> str | None:
        option = OPTION_ATTRIBUTES.get(name)
        return option if option and hasattr(vars(self).get("args"), option) else None


class GenerationConfigView:
    """TRL's `trainer.generation_config`, as a view of the config's sampling options.

    Its `eos_token_id` and `pad_token_id` can be read, but not assigned.
    """

    _args: TrainingConfig

    def __init__(self, args: TrainingConfig, stop_ids: list[int], pad_token_id: int | None) -> None:
        vars(self).update(_args=args, eos_token_id=stop_ids, pad_token_id=pad_token_id)

    def __getattr__(self, name: str) -> Any:
        if name not in GENERATION_OPTIONS:
            raise AttributeError(f"generation_config has only {', '.join(GENERATION_OPTIONS)}, not {name}.")
        return self._args.engine_options()[GENERATION_OPTIONS[name]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in GENERATION_OPTIONS:
            raise BurnishError(f"generation_config can set only {', '.join(GENERATION_OPTIONS)}, not {name}.")
        setattr(self._args, GENERATION_OPTIONS[name], value)


@dataclass
class AcceleratorView:
    """The part of accelerate's `Accelerator` that scripts use through `trainer.accelerator`."""

    ranks: Ranks
    device: torch.device

    @property
    def is_main_process(self) -> bool:
        return self.ranks.is_main_process

    @property
    def is_local_main_process(self) -> bool:
        return self.ranks.launch.local_rank == 0

    @property
    def num_processes(self) -> int:
        return self.ranks.launch.size

    @property
    def process_index(self) -> int:
        return self.ranks.launch.rank

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Concatenates the ranks' tensors. It goes through the host, so it suits metrics."""
        parts = self.ranks.all_gather(torch.atleast_1d(tensor.detach()).tolist(), "gathering a tensor")
        return torch.cat([tensor.new_tensor(part) for part in parts]) if len(parts) > 1 else tensor

    gather_for_metrics = gather

    def wait_for_everyone(self) -> None:
        self.ranks.barrier("waiting for everyone")

    def print(self, *values: object, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def unwrap_model(self, model: Any) -> Any:
        return model


def is_overridden(trainer: Any, name: str) -> bool:
    """Whether a subclass, or an assignment, has replaced a member that Burnish's trainers have or lack."""
    member = inspect.getattr_static(trainer, name, None)
    package = str(getattr(getattr(member, "fget", member), "__module__", "")).partition(".")[0]
    return member is not None and package != "burnish"


def refuse_overrides(trainer: type) -> None:
    """Refuses a subclass that overrides a member which Burnish never uses, since it would have no effect."""
    reasons = {name: why for name, why in UNUSED.items() if is_overridden(trainer, name)}
    # An override from another TRL release is recognised by its call to a `super()` method that does not
    # exist.
    for position, owner in enumerate(trainer.__mro__):
        for name, member in vars(owner).items():
            names = getattr(getattr(member, "__code__", None), "co_names", ())
            is_inherited = any(name in vars(base) for base in trainer.__mro__[position + 1 :])
            if "super" in names and name in names and not is_inherited:
                reasons.setdefault(name, "Burnish's trainers have no such method")
    if reasons:
        raise OptionsError(
            *(f"{trainer.__name__}.{name} would never be called: {why}." for name, why in reasons.items())
        )
