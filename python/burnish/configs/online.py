"""The configs of the trainers that learn from their own completions: GRPO, RLOO, PPO and PRIME."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from burnish.configs.base import unknown_option
from burnish.configs.compatibility import GenerationCompatibility
from burnish.configs.declare import engine, inert, inert_if, option, refused
from burnish.configs.offline import ReferenceSync
from burnish.configs.training import TrainingConfig

# `generation_kwargs` may hold these keys, each of which overrides the option that it maps to.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_completion_length",
    "max_tokens": "max_completion_length",
    "stop_strings": "stop_strings",
    "stop": "stop_strings",
}
# These keys change nothing without beam search, which is refused.
_KEYS_WITHOUT_EFFECT = ("num_beams", "length_penalty", "early_stopping", "pad_token_id", "use_cache")


def _ratio_bound(default: float | None, *, upper: bool) -> float | None:
    return inert_if(
        default,
        f"if it is at {'least' if upper else 'most'} 1",
        lambda bound, _: bound >= 1 if upper else bound <= 1,
        "clip the ratio of the sampler's probabilities to the trainer's, which is 1",
    )


@dataclass(kw_only=True)
class OnlineConfig(TrainingConfig, GenerationCompatibility):
    """Options of GRPO, RLOO, PPO and PRIME."""

    usual_metric: ClassVar[str] = "reward"

    learning_rate: float = 1e-6
    remove_unused_columns: bool = False

    num_generations: int = engine(8, "Completions for each prompt.", group="generation")
    num_generations_eval: int | None = engine(
        None, "Completions for each prompt in evaluation. Unset: as in training."
    )
    generation_batch_size: int | None = engine(
        None, "Completions in a rollout. Give this or steps_per_generation."
    )
    steps_per_generation: int | None = engine(
        None, "Batches in a rollout. Unset: gradient_accumulation_steps."
    )
    shuffle_dataset: bool = engine(True, "Take the prompts in a random order.")
    max_prompt_length: int | None = option(None, "Keep only the last tokens of a longer prompt.")
    chat_template_kwargs: dict[str, Any] | None = option(None, "Variables for the chat template.")

    max_completion_length: int | None = engine(
        512,
        "The maximum number of tokens in a completion, over all its turns. None: until the context is full.",
        also=["response_length"],
        group="generation",
    )
    temperature: float = engine(
        1.0, "Logits are divided by this, both to sample and to train.", group="generation"
    )
    top_k: int | None = engine(0, "Sample among this many likeliest tokens; 0 is all.", group="generation")
    top_p: float = engine(
        1.0, "Sample among the likeliest tokens that together have this probability.", group="generation"
    )
    min_p: float | None = engine(
        None, "Leave out tokens less likely than this fraction of the likeliest.", group="generation"
    )
    repetition_penalty: float = engine(
        1.0, "Above 1, makes tokens that have already appeared less likely.", group="generation"
    )
    generation_kwargs: dict[str, Any] | None = option(
        None, f"Overrides for any of {', '.join(_SAMPLING_KEYS)} and do_sample. Beam search is refused."
    )
    stop_token: str | None = option(None, "One more token that ends a completion; eos is the tokenizer's.")
    stop_token_id: int | None = option(None, "One more token that ends a completion, by its id.")
    stop_strings: list[str] | None = option(
        None, "Texts that end a turn. It keeps the token that completes one."
    )

    tools: list[str] | None = option(
        None, "Functions that the model may call, as module.name or file.py:name."
    )
    environment_factory: str | None = option(
        None, "A class or a function that makes an environment, named likewise."
    )
    rollout_func: str | None = option(None, "A function that replaces generation, named likewise.")
    max_tool_calling_iterations: int | None = option(
        None, "The most rounds of tool calls in an episode. Unset: no limit."
    )
    tool_timeout: float | None = option(
        300.0, "Seconds after which a tool call's result is an error. None: no limit."
    )
    max_tool_response_length: int | None = option(
        65536, "A result with more characters is cut in the middle. None: no limit."
    )
    tool_threads: int = option(
        0, "Threads that run plain tools at once. At 0 they run in turn, on the main thread."
    )

    reward_weights: list[float] | None = engine(None, "A weight for each reward function. Unset: 1 for all.")
    reward_label: int | str | None = option(
        None, "The label of a classifier that is the reward, by name or index."
    )
    reward_timeout: float | None = option(
        None, "Seconds that a call of a reward function may take before the run stops. Unset: no limit."
    )
    mask_truncated_completions: bool = engine(
        False, "Exclude from the loss any completion that reached the length limit."
    )
    overlong_buffer_len: int = engine(
        0, "Tokens before the length limit over which DAPO's penalty grows; 0 is none."
    )
    overlong_penalty_factor: float = engine(1.0, "The size of DAPO's penalty at the length limit.")
    epsilon_high: float | None = engine(None, "The upper clip range, where it differs from the lower.")
    policy_loss: str | None = option(None, "A PolicyLoss of your own, as module.name or file.py:name.")
    disable_dropout: bool = option(False, "Turn LoRA's dropout off. A model's own is always off.")

    max_live_sequences: int | None = engine(
        None, "The maximum number of completions generated at once. Unset: as memory allows.", group="memory"
    )
    cuda_graphs: bool = engine(
        True, "On a GPU, replay each decoding step as one CUDA graph.", group="generation"
    )
    keep_episode_cache: bool = engine(
        True,
        "Keep an episode's KV cache between turns. Off, each turn prefills it all again.",
        group="generation",
    )
    reuse_rollout_activations: bool = engine(
        True, "Keep generation's activations for the update, as memory allows."
    )
    router_replay: bool = engine(
        True, "On the native path, train each token on the experts that generation picked for it."
    )
    log_completions: bool = option(False, "Show completions and their rewards with each log.")
    num_completions_to_print: int | None = option(None, "How many completions to show. Unset: all.")

    def engine_options(self) -> dict[str, Any]:
        options = super().engine_options()
        overrides = dict(self.generation_kwargs or {})
        if not overrides.pop("do_sample", True):
            overrides["top_k"] = 1
        options["stop_strings"] = self.stop_strings
        options |= {_SAMPLING_KEYS[key]: value for key, value in overrides.items() if key in _SAMPLING_KEYS}
        if isinstance(options["stop_strings"], str):
            options["stop_strings"] = [options["stop_strings"]]
        if options["train_sampling_strategy"] == "group_by_length":
            options["train_sampling_strategy"] = "random"
        return options

    def without_effect(self) -> list[str]:
        """Prompts are not grouped by length, in TRL either."""
        groups = self.group_by_length or self.train_sampling_strategy == "group_by_length"
        keys = [
            f"generation_kwargs's {key}"
            for key in self.generation_kwargs or {}
            if key in _KEYS_WITHOUT_EFFECT
        ]
        return super().without_effect() + ["group_by_length"] * groups + keys

    def _normalize(self) -> None:
        super()._normalize()
        if isinstance(self.reward_label, str) and self.reward_label.isdecimal():
            self.reward_label = int(self.reward_label)

    def _problems(self) -> list[str]:
        given = self.generation_kwargs or {}
        unknown = [key for key in given if key not in (*_SAMPLING_KEYS, *_KEYS_WITHOUT_EFFECT, "do_sample")]
        problems = super()._problems() + [
            unknown_option(key, _SAMPLING_KEYS, "generation_kwargs") for key in unknown
        ]
        if given.get("num_beams") not in (None, 1):
            problems.append("generation_kwargs has num_beams, but Burnish has no beam search. Leave it out.")
        least = {"max_tool_calling_iterations": 0, "tool_threads": 0, "max_tool_response_length": 1}
        problems += [
            f"{name} must be at least {bound}, but is {value}."
            for name, bound in least.items()
            if (value := getattr(self, name)) is not None and value < bound
        ]
        if self.tool_timeout is not None and not 0 < self.tool_timeout < 1e9:
            problems.append(
                f"tool_timeout is {self.tool_timeout}. Give seconds above 0 and below 1e9, or None."
            )
        is_normalized_by_it = getattr(self, "loss_type", None) == "dr_grpo"
        if self.max_completion_length is None and (is_normalized_by_it or self.overlong_buffer_len):
            needs = "loss_type dr_grpo" if is_normalized_by_it else "overlong_buffer_len"
            problems.append(f"{needs} is relative to max_completion_length, which must then be a number.")
        return problems


@dataclass
class GroupConfig(OnlineConfig, ReferenceSync):
    """Options of GRPO and RLOO."""

    beta: float = engine(0.0, "Weight of the KL penalty against the reference. At 0 there is no reference.")
    num_iterations: int = engine(1, "How many times each rollout is trained on.")
    epsilon: float = engine(0.2, "How far the probability ratio may move from 1 before it is clipped.")


@dataclass
class GRPOConfig(GroupConfig):
    """Options of group relative policy optimization."""

    kind: ClassVar[str] = "grpo"

    loss_type: str = engine(
        "dapo",
        "dapo, grpo, dr_grpo, bnpo and luspo differ in how they average tokens; or cispo, sapo or vespo.",
    )
    delta: float | None = engine(None, "A cap on the ratio where the advantage is negative.")
    importance_sampling_level: str = engine(
        "token", "A ratio for each token, or for each sequence as in GSPO."
    )
    use_bias_correction_kl: bool = engine(True, "Weight the KL penalty by the probability ratio.")
    entropy_coef: float = engine(0.0, "Weight of the entropy bonus.")
    adv_estimator: Callable[..., Any] | str | None = engine(
        "grpo",
        "grpo, reinforce_plus_plus, reinforce_plus_plus_baseline, remax, or a function, which may be named "
        "as module.name or file.py:name.",
        cpp_type="std::string",
    )
    gamma: float = engine(1.0, "Discount for each token, in reinforce_plus_plus.")
    scale_rewards: Literal[True, False] | str | None = engine(
        "group", "Divide advantages by the standard deviation of the group or of the batch, or by none."
    )
    multi_objective_aggregation: str = engine(
        "sum_then_normalize", "How several rewards combine: sum_then_normalize or normalize_then_sum."
    )
    filter_groups: bool = engine(
        False, "Replace groups whose rewards are all equal with new ones, as in DAPO."
    )
    max_num_gen_batches: int = engine(
        10, "The maximum number of rollouts that filter_groups may generate to fill one."
    )

    top_entropy_quantile: float = engine(
        1.0, "Train on only this share of a batch's tokens, those with the highest entropy."
    )
    off_policy_mask_threshold: float | None = engine(
        None, "Drop a completion with a negative advantage if its mean KL from the sampler is above this."
    )
    use_adaptive_entropy: bool = engine(
        False, "Give the entropy bonus only while entropy is at most entropy_target, and adapt its weight."
    )
    entropy_target: float = engine(0.2, "The mean entropy of a token that the adaptive bonus aims for.")
    entropy_coef_delta: float = engine(0.005, "How far each step moves the adaptive weight.")
    entropy_coef_min: float = engine(0.0, "The lowest adaptive weight.")
    entropy_coef_max: float = engine(1.0, "The highest adaptive weight.")
    sapo_temperature_pos: float = engine(1.0, "The steepness of SAPO's gate where the advantage is positive.")
    sapo_temperature_neg: float = engine(1.05, "The same where it is negative.")
    vespo_k_pos: float = engine(
        2.0, "The power of the ratio in VESPO's weight, where the advantage is positive."
    )
    vespo_lambda_pos: float = engine(3.0, "That weight's rate of decay.")
    vespo_k_neg: float = engine(3.0, "The power where the advantage is negative.")
    vespo_lambda_neg: float = engine(2.0, "The rate of decay where the advantage is negative.")

    log_completions_hub_repo: str | None = refused(
        None, "upload completions: log_completions writes them to completions.jsonl"
    )
    cast_lm_head_to_fp32: bool = inert(False)
    # These correct for a sampler that differs from the trainer. Here the two use the same weights.
    vllm_importance_sampling_correction: bool = inert(True)
    vllm_importance_sampling_mode: str = inert("sequence_mask")
    vllm_importance_sampling_clip_max: float | None = _ratio_bound(3.0, upper=True)
    vllm_importance_sampling_clip_min: float | None = _ratio_bound(None, upper=False)
    vllm_importance_sampling_cap: float | None = _ratio_bound(None, upper=True)

    @property
    def advantage_function(self) -> str | Callable[..., Any] | None:
        """`adv_estimator`, if it is a function or the name of one."""
        given = self.adv_estimator or "grpo"
        return given if callable(given) or "." in given or ":" in given else None

    def engine_options(self) -> dict[str, Any]:
        return super().engine_options() | ({"adv_estimator": "custom"} if self.advantage_function else {})

    def _normalize(self) -> None:
        super()._normalize()
        words = {"true": "group", "false": "none"}
        self.scale_rewards = words.get(str(self.scale_rewards).lower(), self.scale_rewards)


@dataclass
class RLOOConfig(GroupConfig):
    """Options of REINFORCE with a leave-one-out baseline."""

    kind: ClassVar[str] = "rloo"

    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = engine(
        False, "Normalise a rollout's advantages to mean 0 and standard deviation 1."
    )
    reward_clip_range: tuple[float, float] | None = engine(
        None, "The lowest and highest reward; others are clipped."
    )


@dataclass
class ProximalConfig(OnlineConfig):
    """Options of PPO and PRIME, in which a step is one rollout and all its updates."""

    disable_dropout: bool = True
    num_ppo_epochs: int = engine(1, "Passes over each rollout.", also=["num_iterations"])
    num_mini_batches: int = engine(1, "Updates in each pass.")
    cliprange: float = engine(
        0.2, "How far the probability ratio may move from 1 before it is clipped.", also=["epsilon"]
    )
    clip_ratio_c: float | None = engine(
        None, "Dual clip: a cap on the ratio where the advantage is negative."
    )
    entropy_coef: float = engine(0.0, "Weight of the entropy bonus.")


@dataclass
class PPOConfig(ProximalConfig):
    """Options of proximal policy optimization."""

    kind: ClassVar[str] = "ppo"

    learning_rate: float = 3e-6
    num_generations: int = 1
    max_completion_length: int | None = 53
    temperature: float = 0.7
    num_ppo_epochs: int = 4

    total_episodes: int | None = engine(None, "Completions in the whole run, in place of num_train_epochs.")
    kl_coef: float = engine(0.05, "Weight of the KL penalty in each token's reward.", also=["beta"])
    kl_estimator: str = engine("k1", "How KL is estimated from a token's log-ratio: k1, k2 or k3.")
    adap_kl_ctrl: bool = engine(False, "Adapt kl_coef to bring the KL to kl_target.")
    kl_target: float = engine(6.0, "The KL to aim for, summed over a completion.")
    kl_horizon: int = engine(10000, "Completions over which kl_coef adapts.")
    gamma: float = engine(1.0, "Discount for each token.")
    lam: float = engine(0.95, "The lambda of generalized advantage estimation.")
    whiten_rewards: bool = engine(
        False, "Scale the tokens' rewards to standard deviation 1, keeping their mean."
    )
    missing_eos_penalty: float | None = engine(
        None, "Subtracted from the reward of a completion that has no stop token."
    )
    vf_coef: float = engine(0.1, "Weight of the value loss.")
    cliprange_value: float = engine(0.2, "How far a value may move from the rollout's before it is clipped.")
    critic_learning_rate: float | None = engine(
        None, "A separate critic's learning rate. Unset: learning_rate."
    )
    value_model_path: str | None = option(
        None, "A separate critic. Unset: a value head on the policy's trunk."
    )
    sft_model_path: str | None = option(None, "The policy to start from, where no model is given.")
    reward_model_path: str | None = option(None, "The reward model, where no reward function is given.")

    local_rollout_forward_batch_size: int = inert(64)
    num_sample_generations: int = inert(10)
    exp_name: str | None = inert(None)


@dataclass
class PRIMEConfig(ProximalConfig):
    """Options of PRIME, which learns a reward for each token from the outcomes alone."""

    kind: ClassVar[str] = "prime"

    num_generations: int = 4
    clip_ratio_c: float = engine(3.0, "Dual clip: a cap on the ratio where the advantage is negative.")
    entropy_coef: float = 0.001

    prm_model_path: str | None = option(None, "The initial process reward model. Unset: the policy.")
    prm_use_fused_kernels: bool = option(True, "As use_fused_kernels, for the process reward model.")
    prm_update: str = engine("before", "Update the process reward model before or after it scores a rollout.")
    prm_learning_rate: float = engine(1e-6, "The process reward model's learning rate.")
    prm_beta: float = engine(
        0.05, "The scale of the process reward model's log-ratios against its initial weights."
    )
    prm_max_grad_norm: float = engine(10.0, "The process reward model's gradients are clipped to this norm.")
    reward_dpo_coef: float = engine(5.0, "Weight of the process reward in the advantage.")
    reward_gt_coef: float = engine(5.0, "Weight of the outcome in the advantage.")
    oversample_factor: int = engine(4, "Sample this many times as many prompts as are kept.")
    filter_accuracy: bool = engine(True, "Prefer groups whose accuracy is within the bounds.")
    accuracy_lower_bound: float = engine(0.2, "The lowest accuracy of a preferred group.")
    accuracy_upper_bound: float = engine(0.8, "The highest accuracy of a preferred group.")
    filter_truncate: bool = engine(True, "Prefer groups with no completion at the length limit.")
