"""The options of `burnish eval`. Those that training also has are declared with the trainers' options."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

from dataclasses import dataclass
from typing import Any, Literal

from burnish.configs.base import Options
from burnish.configs.declare import declarations, option
from burnish.configs.offline import SFTConfig
from burnish.configs.online import GRPOConfig

_RL, _SFT = declarations(GRPOConfig), declarations(SFTConfig)


def _as_in_training(name: str) -> Any:
    declared = (_SFT | _RL)[name]
    return option(
        declared.default, declared.help, also=declared.help.other_names, secret=declared.help.secret
    )


@dataclass(kw_only=True)
class _LossConfig(SFTConfig):
    chat_template_kwargs: dict[str, Any] | None = _as_in_training("chat_template_kwargs")


@dataclass(kw_only=True)
class EvalConfig(Options):
    """How an evaluation samples and scores."""

    num_generations: int = option(1, "Completions for each prompt.")
    temperature: float | None = option(
        None, "Logits are divided by this. Unset: 0, the likeliest token, for one completion; 1 for several."
    )
    pass_at: list[int] | None = option(
        None, "Each k of pass@k. Unset: the powers of 2 below num_generations, and that number."
    )
    pass_threshold: float = option(1.0, "The lowest reward that counts as a pass.")
    confidence: float = option(0.95, "The confidence level of the intervals.")
    per_device_eval_batch_size: int = option(128, "Completions in a batch. The samples depend on it.")
    max_completion_length: int | None = option(
        512, "The maximum number of tokens in a completion.", also=["max_new_tokens", "response_length"]
    )
    seed: int = option(42, "Seeds sampling.")
    use_cpu: bool = option(False, "Run on the CPU even where there is a GPU.", also=["no_cuda"])
    bf16: bool | None = option(None, "Compute in bfloat16. Unset: where the hardware has it.")

    compute_loss: bool | None = option(
        None, "Measure loss and perplexity. Unset: on SFT rows with no reward, and on rows with a completion."
    )

    max_length: int | None = option(
        1024, "The loss covers at most this many tokens of a row.", also=["max_seq_length"]
    )
    truncation_mode: Literal["keep_start", "keep_end"] = _as_in_training("truncation_mode")
    dataset_text_field: str = _as_in_training("dataset_text_field")
    completion_only_loss: bool | None = _as_in_training("completion_only_loss")
    assistant_only_loss: bool = _as_in_training("assistant_only_loss")
    use_fused_kernels: bool = _as_in_training("use_fused_kernels")
    top_k: int | None = _as_in_training("top_k")
    top_p: float = _as_in_training("top_p")
    min_p: float | None = _as_in_training("min_p")
    repetition_penalty: float = _as_in_training("repetition_penalty")
    generation_kwargs: dict[str, Any] | None = _as_in_training("generation_kwargs")
    stop_token: str | None = _as_in_training("stop_token")
    stop_token_id: int | None = _as_in_training("stop_token_id")
    stop_strings: list[str] | None = _as_in_training("stop_strings")
    tools: list[str] | None = _as_in_training("tools")
    environment_factory: str | None = _as_in_training("environment_factory")
    rollout_func: str | None = _as_in_training("rollout_func")
    max_tool_calling_iterations: int | None = _as_in_training("max_tool_calling_iterations")
    tool_timeout: float | None = _as_in_training("tool_timeout")
    max_tool_response_length: int | None = _as_in_training("max_tool_response_length")
    tool_threads: int = _as_in_training("tool_threads")
    max_prompt_length: int | None = _as_in_training("max_prompt_length")
    chat_template_kwargs: dict[str, Any] | None = _as_in_training("chat_template_kwargs")
    reward_weights: list[float] | None = _as_in_training("reward_weights")
    reward_label: int | str | None = _as_in_training("reward_label")
    reward_timeout: float | None = _as_in_training("reward_timeout")
    memory_budget: int | str | None = _as_in_training("memory_budget")
    max_live_sequences: int | None = _as_in_training("max_live_sequences")
    model_init_kwargs: dict[str, Any] | None = _as_in_training("model_init_kwargs")
    trust_remote_code: bool = _as_in_training("trust_remote_code")

    @property
    def pass_at_values(self) -> list[int]:
        """Each k of pass@k, in order."""
        usual = [*(2**power for power in range(self.num_generations.bit_length())), self.num_generations]
        return sorted(set(self.pass_at or usual))

    def rollout_config(self) -> GRPOConfig:
        """Returns the config of a trainer that would read, sample and score prompts in the same way."""
        values = {name: getattr(self, name) for name in declarations(EvalConfig) if name in _RL}
        if self.temperature is None:
            values["temperature"] = float(self.num_generations > 1)
        return GRPOConfig(**values, shuffle_dataset=False)

    def sft_config(self) -> SFTConfig:
        """Returns the config of a trainer that would tokenise rows and compute their loss in the same way."""
        names = declarations(EvalConfig).keys() & declarations(_LossConfig)
        return _LossConfig(**{name: getattr(self, name) for name in names})

    def _problems(self) -> list[str]:
        counts = ("num_generations", "per_device_eval_batch_size")
        problems = [
            f"{name} must be at least 1, but is {count}."
            for name in counts
            if (count := getattr(self, name)) < 1
        ]
        problems += [
            f"pass_at has {k}, but k must be from 1 to num_generations, which is {self.num_generations}."
            for k in self.pass_at or ()
            if not 1 <= k <= self.num_generations
        ]
        if not 0 < self.confidence < 1:
            problems.append(f"confidence must be between 0 and 1, as 0.95 is, but is {self.confidence}.")
        return problems
