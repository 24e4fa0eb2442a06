"""Applies the changes that a script or a callback makes to a trainer, or refuses them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.configs.base import OptionsError
from burnish.configs.declare import Use, declarations
from burnish.configs.training import own_attributes
from burnish.errors import BurnishError
from burnish.models.tokens import extra_stop_ids
from burnish.notices import notice
from burnish.ranks.collectives import Ranks
from burnish.trainers.callbacks import TrainerAPI
from burnish.trainers.compatibility import GENERATION_OPTIONS
from burnish.trainers.datasets import PreparedData, dataset_version
from burnish.trainers.models import ModelSet
from burnish.trainers.optimizer import TorchOptimizer
from burnish.trainers.outputs import OutputDir
from burnish.trainers.prepared import has_own_collator
from burnish.trainers.rewards import TrainerRewards

# Python reads these options each time that they are used, or they only label the run.
_READ_WHEN_USED = """
    warmup_ratio rpo_alpha generation_kwargs stop_token stop_token_id stop_strings reward_label reward_timeout
    max_tool_calling_iterations tool_timeout max_tool_response_length tool_threads
    log_completions num_completions_to_print do_eval metric_for_best_model greater_is_better
    save_only_model load_best_model_at_end save_merged_model push_to_hub hub_model_id hub_revision
    hub_token hub_strategy hub_always_push hub_private_repo report_to run_name project trackio_space_id
    trackio_bucket_id trackio_static_space_id disable_tqdm remove_unused_columns
    batch_eval_metrics eval_do_concat_batches include_for_metrics prediction_loss_only
""".split()  # noqa: SIM905
# These are read when `train` starts.
_READ_BY_TRAIN = """
    output_dir resume_from_checkpoint overwrite_output_dir allow_dataset_change dry_run save_total_limit
    profile group_by_length accelerator_config label_smoothing_factor
""".split()  # noqa: SIM905
# Changing one of these tokenises the rows again.
_DATA_OPTIONS = """
    max_length max_prompt_length max_completion_length truncation_mode dataset_text_field
    completion_only_loss assistant_only_loss shuffle_dataset seed packing packing_strategy eval_packing
    chat_template_kwargs dataset_kwargs length_column_name
""".split()  # noqa: SIM905
# Any engine option may change between runs. These define a run's batches and memory, so they are fixed during
# it.
_FIXED_IN_A_RUN = """
    num_train_epochs max_steps total_episodes per_device_train_batch_size gradient_accumulation_steps
    dataloader_drop_last train_sampling_strategy seed data_seed shuffle_dataset num_generations
    generation_batch_size steps_per_generation num_iterations memory_budget micro_batch_tokens
    max_live_sequences activation_checkpointing reuse_rollout_activations tf32 adap_kl_ctrl
    precompute_ref_log_probs full_determinism optim activation_offloading device_memory
""".split()  # noqa: SIM905
# With the second option set, the first is only where the engine's own value starts.
_ADAPTED_BY = {"kl_coef": "adap_kl_ctrl", "entropy_coef": "use_adaptive_entropy"}


class ChangeTracker:
    """Passes the changes to the config, the datasets, the tokenizer and the rewards on to the engine."""

    def __init__(
        self,
        trainer: TrainerAPI,
        ranks: Ranks,
        models: ModelSet,
        data: PreparedData,
        rewards: TrainerRewards | None,
        output: OutputDir,
        optimizer: TorchOptimizer,
    ) -> None:
        self._trainer, self._ranks, self._models, self._data = trainer, ranks, models, data
        self._rewards, self._output, self._optimizer = rewards, output, optimizer
        self._had_own_collator = has_own_collator(trainer)
        self._options = OptionChanges(trainer.args)
        self._pending: set[str] = set()  # These have changed, and are not yet in `engine_options`.
        self._rewards_in_checkpoint: list[str] | None = None
        self.engine_options = self._make_engine_options()

    def engine(self) -> _engine.Trainer:
        self.sync()
        return self._models.engine(self.engine_options)

    def sync(self) -> None:
        """Applies what a script or a callback has changed in the config or assigned to the trainer."""
        trainer, pending, in_run = self._trainer, self._pending, self._models.is_training
        if not isinstance(trainer.args, trainer.config_class):
            trainer.args = trainer.config_class.adopt(trainer.args)
        if in_run and dataset_version(trainer.given_train_dataset) != self._dataset_at_start:
            raise BurnishError(
                "train_dataset cannot change during training: stop the run, assign it, and call train again."
            )
        pending |= self._options.take(trainer.args, in_run=in_run, check=self._optimizer.check_changes)
        if self._had_own_collator != has_own_collator(trainer):
            if in_run:
                raise BurnishError("data_collator cannot be added or removed during training.")
            self._had_own_collator = not self._had_own_collator
            self._data.invalidate()
            pending.add("data_collator")
        if self._rewards and self._rewards.sync(pending):
            pending.add("reward_funcs")
        may_have_edits = not in_run or trainer.callback_handler.has_user_callbacks()
        if may_have_edits and (
            name := self._data.sync_tokenizer(self._models.current_policy(), is_training=in_run)
        ):
            pending.add(name)
        if pending:
            self.engine_options = self._make_engine_options()
            of_kto = ["per_device_train_batch_size"] * (trainer.args.kind == "kto")  # It pairs the rows.
            if not in_run and pending & {*_DATA_OPTIONS, *of_kto, "reward_funcs", "processing_class"}:
                self._data.invalidate()
            pending.clear()

    def begin_run(self) -> None:
        self._options.begin_run()
        self._dataset_at_start: object = dataset_version(self._trainer.given_train_dataset)
        self._rewards_at_start, self._rewards_in_checkpoint = self._reward_names(), None

    def apply_before_step(self) -> None:
        """Gives the engine the callbacks' changes, and checks that they are the same on all ranks."""
        self.engine()
        needed, self._rewards_in_checkpoint = self._rewards_in_checkpoint, None
        if needed and needed != self._reward_names() == self._rewards_at_start:
            raise BurnishError(
                f"A callback had changed reward_funcs to {', '.join(needed)} before this checkpoint. "
                "Assign those to the trainer before resuming it."
            )
        if self._trainer.callback_handler.has_user_callbacks():
            self._models.sync_weight_edits()
        if self._ranks.launch.size > 1:
            self._ranks.require_same({"what callbacks have changed": self.state_dict()})

    def state_dict(self) -> dict[str, Any]:
        """What callbacks have changed since `train` was called, as JSON values for a checkpoint."""
        rewards = self._reward_names()
        return {
            "options": self._options.since_run_began(self._trainer.args),
            "frozen": self._models.frozen(),
            "reward_names": None if rewards == self._rewards_at_start else rewards,
        }

    def restore(self, changes: Mapping[str, Any]) -> None:
        self._options.restore(self._trainer.args, changes.get("options", {}))
        self._models.resume(changes.get("frozen", []))
        self._rewards_in_checkpoint = changes.get("reward_names")  # The functions cannot be stored.

    def _reward_names(self) -> list[str] | None:
        return self._rewards.function_names() if self._rewards else None

    def _make_engine_options(self) -> dict[str, Any]:
        args, stop_ids = self._trainer.args, self._data.stop_token_ids
        options: dict[str, Any] = args.engine_options()
        if args.profile:
            options["profile_path"] = str(self._output.path / "trace.json")
        if options.get("precompute_ref_log_probs") and has_own_collator(self._trainer):
            notice(
                "data_collator may change a row's tokens, so the reference scores each batch, and "
                "precompute_ref_log_probs saves no memory."
            )
            options["precompute_ref_log_probs"] = False
        if self._rewards:
            scorer = self._rewards.scorer
            stop_ids = list(dict.fromkeys(stop_ids + extra_stop_ids(self._trainer.tokenizer, args)))
            options |= {"reward_names": scorer.names, "reward_model_bytes": scorer.model_bytes}
            options["reward_weights"] = scorer.weights(options.get("reward_weights"))
        return options | {"stop_token_ids": stop_ids}


class OptionChanges:
    """Finds the options that have changed, and refuses a change that cannot take effect."""

    def __init__(self, args: TrainingConfig) -> None:
        self._uses = {name: declared.help.use for name, declared in declarations(type(args)).items()}
        self._text = self._as_text(args)
        self._original = _attributes_of_original(args)
        self._values = self._values_at_start = args.honoured_values()
        self._changed_in_run: set[str] = set()

    def begin_run(self) -> None:
        self._values_at_start, self._changed_in_run = self._values, set()

    def since_run_began(self, args: TrainingConfig) -> dict[str, list[Any]]:
        """Returns the first and current value of each changed option, except the hub's, for secrecy."""
        now = self._values if self._as_text(args) == self._text else args.honoured_values()
        first = now | self._values_at_start
        return {
            name: [first[name], value]
            for name, value in now.items()
            if value != first[name] or name in self._changed_in_run
            if not name.startswith("hub_") and not self._why_not_allowed(args, name, in_run=True)
        }

    def restore(self, args: TrainingConfig, changes: Mapping[str, list[Any]]) -> None:
        """Reapplies a checkpoint's changes, except to an option that the user has since changed."""
        for name, (first, latest) in changes.items():
            if self._values_at_start.get(name) in (first, latest):
                setattr(args, name, latest)
                self._values_at_start = self._values_at_start | {name: first}
                self._changed_in_run.add(name)

    def take(self, args: TrainingConfig, *, in_run: bool, check: Callable[[set[str]], None]) -> set[str]:
        """Returns the names of the options that changed since the last call. It is fast if none did."""
        self._sync_from_trl_config(args)
        if self._as_text(args) == self._text:
            return set()
        args.validate()
        values = args.honoured_values()
        changed = {name for name, value in values.items() if value != self._values.get(name, value)}
        problems = [
            f"{name} {why}." for name in sorted(changed) if (why := self._why_not_allowed(args, name, in_run))
        ]
        if problems := problems + _overridden(args, changed):
            raise OptionsError(*problems)
        check(changed)
        self._text, self._values = self._as_text(args), values
        self._changed_in_run |= changed
        return changed

    def _sync_from_trl_config(self, args: TrainingConfig) -> None:
        """Copies later changes from a TRL config object, of which the trainer holds only a converted copy."""
        earlier, self._original = self._original, _attributes_of_original(args)
        for name, text in self._original.items():
            if earlier and earlier.get(name) != text:
                setattr(args, name, getattr(vars(args)["_adopted_from"], name))

    def _as_text(self, args: TrainingConfig) -> str:
        return repr([getattr(args, name) for name in self._uses])

    def _why_not_allowed(self, args: TrainingConfig, name: str, in_run: bool) -> str | None:
        if name in _READ_WHEN_USED:
            return None
        if self._uses[name] is Use.ENGINE:
            is_adapted = name in _ADAPTED_BY and getattr(args, _ADAPTED_BY[name], False)
            may_change_in_run = name not in _FIXED_IN_A_RUN and not is_adapted
        elif name in _READ_BY_TRAIN or name in _DATA_OPTIONS:
            may_change_in_run = False
        else:
            return "cannot change once the trainer is made: make a new trainer"
        if in_run and not may_change_in_run:
            return "cannot change during training: stop the run, change it, and call train again"
        return None


def _attributes_of_original(args: TrainingConfig) -> dict[str, str]:
    original = vars(args).get("_adopted_from")
    return {} if original is None else {name: repr(value) for name, value in own_attributes(original).items()}


def _overridden(args: TrainingConfig, changed: Collection[str]) -> list[str]:
    if not getattr(args, "generation_kwargs", None):
        return []
    sent = args.engine_options()
    return [
        f"{name} was changed, but generation_kwargs overrides it: change it there."
        for name in GENERATION_OPTIONS.values()
        if name in changed and sent[name] != getattr(args, name)
    ]
