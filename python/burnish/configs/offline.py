"""The configs of the trainers that learn from a fixed dataset: SFT, reward models and preferences."""

# ruff: noqa: RUF009 - the calls in defaults make dataclass fields.

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from burnish.configs.base import Options, unknown_option
from burnish.configs.compatibility import LabelSmoothing
from burnish.configs.declare import declarations, engine, inert, inert_if, option, refused
from burnish.configs.training import TrainingConfig
from burnish.configs.values import conform

_ONE_ADAPTER = "hold several adapters: the reference is a frozen copy of the one that trains"
# Older scripts pass these keys in dataset_kwargs, and TRL no longer reads them.
_OLDER_DATASET_KEYS = ("add_special_tokens", "append_concat_token")
_SMOOTHED_DPO_LOSSES = {"robust", "exo_pair", "aot", "aot_unpaired", "udpo"}


@dataclass(kw_only=True)
class ReferenceSync(Options):
    """Options of the trainers whose reference model can follow the policy."""

    sync_ref_model: bool = engine(
        False, "Move the reference towards the policy at intervals.", group="reference"
    )
    ref_model_mixup_alpha: float = engine(
        0.6, "The policy's weight in the reference after each update.", group="reference"
    )
    ref_model_sync_steps: int = engine(512, "Steps between updates of the reference.", group="reference")


@dataclass
class OfflineConfig(TrainingConfig):
    """Options of SFT, reward models and preferences."""

    max_length: int | None = option(
        1024,
        "The maximum number of tokens in a sequence. Longer ones are cut, or dropped for a reward model.",
        also=["max_seq_length"],
    )
    chat_template_path: str | None = option(None, "A Jinja file, or a tokenizer whose chat template to use.")
    eos_token: str | None = option(None, "The token that ends a sequence. Unset: the tokenizer's.")
    pad_token: str | None = option(
        None, "The padding token of the saved tokenizer. Batches are never padded."
    )
    truncation_mode: Literal["keep_start", "keep_end"] = option(
        "keep_start", "Which end of a long sequence is kept."
    )
    padding_free: bool = inert(False)


@dataclass
class SFTConfig(LabelSmoothing, OfflineConfig):
    """Options of supervised fine-tuning."""

    kind: ClassVar[str] = "sft"

    learning_rate: float = 2e-5
    loss_type: str = engine(
        "nll", "nll or chunked_nll, the same loss; or dft, which weights a token by its probability."
    )
    dataset_text_field: str = option(
        "text",
        "The column that holds plain text. It takes priority over conversations and, if it is not called "
        "text, over every other column.",
    )
    completion_only_loss: bool | None = option(
        None, "Train only on completions. Unset: where rows have a prompt or a completion_mask."
    )
    assistant_only_loss: bool = option(
        False, "Train only on the assistant's turns, as the chat template marks them."
    )
    shuffle_dataset: bool = option(False, "Shuffle the rows once, before packing.")
    packing: bool = option(False, "Join sequences into rows of max_length tokens.")
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = option(
        "bfd",
        "Best fit, cutting (bfd) or splitting (bfd_split) long sequences; or end to end (wrapped).",
    )
    eval_packing: bool | None = option(None, "Pack the evaluation rows. Unset: as packing.")
    dataset_kwargs: dict[str, Any] | None = option(
        None,
        "With skip_prepare_dataset, each row is read anew whenever it is used, and token ids are not cut or "
        "packed.",
    )
    num_of_sequences: int | None = inert(None)
    chars_per_token: float | None = inert(None)

    def without_effect(self) -> list[str]:
        older = [key for key in self.dataset_kwargs or {} if key in _OLDER_DATASET_KEYS]
        return super().without_effect() + [f"dataset_kwargs's {key}" for key in older]

    def _problems(self) -> list[str]:
        given, known = self.dataset_kwargs or {}, ("skip_prepare_dataset", *_OLDER_DATASET_KEYS)
        problems = [unknown_option(str(key), known, "dataset_kwargs") for key in given if key not in known]
        if "skip_prepare_dataset" in given:
            try:
                given["skip_prepare_dataset"] = conform(given["skip_prepare_dataset"], bool | None)
            except ValueError as error:
                problems.append(f"dataset_kwargs's skip_prepare_dataset {error}.")
        return super()._problems() + problems

    def _normalize(self) -> None:
        super()._normalize()
        older_words: dict[str, Any] = {"ffd": "bfd", "bfd-requeue": "bfd_split"}
        self.packing_strategy = older_words.get(str(self.packing_strategy), self.packing_strategy)


@dataclass
class RewardConfig(OfflineConfig):
    """Options of reward model training."""

    kind: ClassVar[str] = "reward"

    learning_rate: float = 1e-4
    center_rewards_coefficient: float | None = engine(
        None, "The weight of a penalty on the squared sum of a pair's rewards."
    )
    disable_dropout: bool = option(True, "Turn LoRA's dropout off. A model's own is always off.")


@dataclass
class PreferenceConfig(OfflineConfig):
    """Options of DPO, KTO, ORPO and CPO."""

    learning_rate: float = 1e-6
    max_prompt_length: int | None = option(
        None,
        "Keep only the last tokens of a longer prompt. KTO, ORPO and CPO cut it only in a row that exceeds "
        "max_length.",
    )
    disable_dropout: bool = option(True, "Turn LoRA's dropout off. A model's own is always off.")
    generate_during_eval: bool = inert(False)
    padding_value: int | None = inert(None)
    label_pad_token_id: int = inert_if(
        -100, "if it is negative", lambda token, _: token < 0, "leave a token out of the loss by its id"
    )
    is_encoder_decoder: bool | None = refused(None, "train encoder-decoder models")
    # Outside DPO, TRL reads this only for encoder-decoder models.
    max_completion_length: int | None = inert(None)


@dataclass
class ReferenceConfig(PreferenceConfig, ReferenceSync):
    """Options of DPO and KTO, which compare the policy with a reference."""

    beta: float = engine(0.1, "Scale of the log-ratios. A larger one keeps the policy nearer the reference.")
    precompute_ref_log_probs: bool = engine(
        False, "Score every row with the reference once, before training."
    )
    precompute_ref_batch_size: int | None = inert(None)
    ref_model_init_kwargs: dict[str, Any] | None = option(
        None, "As model_init_kwargs, for a `ref_model` that is given by its name or folder."
    )
    model_adapter_name: str | None = refused(None, _ONE_ADAPTER)
    ref_adapter_name: str | None = refused(None, _ONE_ADAPTER)


@dataclass
class DPOConfig(ReferenceConfig):
    """Options of direct preference optimization."""

    kind: ClassVar[str] = "dpo"

    loss_type: list[str] | str = engine(
        ["sigmoid"],
        "The losses to add up, chosen from sigmoid, sigmoid_norm, hinge, ipo, exo_pair, robust, discopop, "
        "udpo, sft, nca_pair, bco_pair, sppo_hard, aot, aot_unpaired, apo_zero and apo_down.",
    )
    loss_weights: list[float] | None = engine(None, "A weight for each loss. Unset: 1 for all.")
    label_smoothing: float = engine(
        0.0, "The fraction of pairs assumed to be mislabelled, for robust, exo_pair, udpo and the aot losses."
    )
    f_divergence_type: str = engine(
        "reverse_kl",
        "The divergence from the reference: reverse_kl, forward_kl, js_divergence or alpha_divergence.",
    )
    f_alpha_divergence_coef: float = engine(0.5, "The alpha of alpha_divergence. 1 gives reverse_kl.")
    ld_alpha: float | None = engine(
        None, "LD-DPO's weight, from 0 to 1, for the tokens past the length of a pair's shorter answer."
    )
    use_weighting: bool = engine(False, "Weight each pair by how likely the policy is to give it, as in WPO.")
    discopop_tau: float = engine(0.05, "The temperature with which discopop mixes its two losses.")

    # TRL has removed these, but scripts still use them.
    max_completion_length: int | None = option(None, "Keep only the first tokens of a longer answer.")
    rpo_alpha: float | None = option(None, "The older way to add the sft loss, with this weight.")
    reference_free: bool = refused(False, "have DPO without a reference, other than as CPOTrainer")
    force_use_ref_model: bool = inert(False)
    use_logits_to_keep: bool = inert(False)

    def engine_options(self) -> dict[str, Any]:
        options = super().engine_options()
        if self.rpo_alpha:
            options["loss_weights"] = [*(self.loss_weights or [1.0] * len(self.loss_type)), self.rpo_alpha]
            options["loss_type"] = [*self.loss_type, "sft"]
        return options

    def without_effect(self) -> list[str]:
        return super().without_effect() + _unread(
            self,
            label_smoothing=not _SMOOTHED_DPO_LOSSES.isdisjoint(self.loss_type),
            f_alpha_divergence_coef=self.f_divergence_type == "alpha_divergence",
            discopop_tau="discopop" in self.loss_type,
        )

    def _problems(self) -> list[str]:
        limit = self.max_completion_length
        is_wrong = limit is not None and limit < 1
        return super()._problems() + [f"max_completion_length must be at least 1, but is {limit}."] * is_wrong

    def _normalize(self) -> None:
        super()._normalize()
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        if isinstance(self.loss_type, list):  # aot_pair is the older name.
            self.loss_type = ["aot_unpaired" if name == "aot_pair" else name for name in self.loss_type]


@dataclass
class KTOConfig(ReferenceConfig):
    """Options of Kahneman-Tversky optimization, which learns from completions labelled one by one."""

    kind: ClassVar[str] = "kto"

    train_sampling_strategy: str = "sequential"
    loss_type: str = engine("kto", "kto, or apo_zero_unpaired, which has no estimate of the KL divergence.")
    desirable_weight: float = engine(1.0, "The weight of the rows whose label is true.")
    undesirable_weight: float = engine(1.0, "The weight of the rows whose label is false.")

    @property
    def rows_in_batch(self) -> int:
        """The rows of one batch of all replicas, which exchange their completions for the KL estimate."""
        return self.per_device_train_batch_size * self._replicas


@dataclass
class ORPOConfig(PreferenceConfig):
    """Options of odds ratio preference optimization."""

    kind: ClassVar[str] = "orpo"

    beta: float = engine(0.1, "The weight of the odds ratio loss, which ORPO's paper calls lambda.")


@dataclass
class CPOConfig(PreferenceConfig):
    """Options of contrastive preference optimization, SimPO and AlphaPO."""

    kind: ClassVar[str] = "cpo"

    beta: float = engine(0.1, "Scale of the rewards.")
    loss_type: str = engine("sigmoid", "sigmoid, hinge, ipo or simpo. alphapo is simpo with cpo_alpha 0.")
    label_smoothing: float = engine(
        0.0, "The fraction of pairs assumed to be mislabelled, for sigmoid and simpo."
    )
    cpo_alpha: float = engine(1.0, "The weight of the chosen answer's negative log-likelihood. SimPO has 0.")
    simpo_gamma: float = engine(0.5, "The margin between a pair's rewards that simpo aims for.")
    alpha: float = engine(0.0, "AlphaPO's shape: a reward is (1 - p^-alpha) / alpha, and log p at 0.")

    def without_effect(self) -> list[str]:
        is_simpo = self.loss_type == "simpo"
        return super().without_effect() + _unread(
            self, label_smoothing=is_simpo or self.loss_type == "sigmoid", simpo_gamma=is_simpo
        )

    def _normalize(self) -> None:
        super()._normalize()
        if self.loss_type == "alphapo":
            self.loss_type, self.cpo_alpha = "simpo", 0.0


def _unread(config: Options, **is_read: bool) -> list[str]:
    """Returns those of the options that are set, although the chosen loss does not read them."""
    declared = declarations(type(config))
    return [
        name for name, read in is_read.items() if not read and declared[name].is_set(getattr(config, name))
    ]
