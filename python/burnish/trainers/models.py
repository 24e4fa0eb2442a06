"""The models that take part in a run, and the engine's trainer over them."""

import dataclasses
import importlib.util
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.data.images import ImageStore
from burnish.errors import BurnishError
from burnish.mesh import Mesh
from burnish.models import EngineModel, LoadOptions, ModelSource, load_model, modules
from burnish.models.changes import WeightEdits
from burnish.models.loading import Head
from burnish.models.tensors import sample_step
from burnish.notices import notice

_CHANGED_IN_RUN = (
    "{} was changed in a way that needs it to be loaded again, which cannot be done during training. A "
    "callback may edit weights in place, and freeze or unfreeze parameters that were trainable when "
    "training began. To unfreeze one later, leave it trainable and freeze it in on_train_begin."
)

_REFERENCE_FREE = ("orpo", "cpo")


class ModelSet:
    """The policy and, where the algorithm needs them, a reference, a critic and a reward model.

    The layout of the engine's buffers depends on which parameters train. So when a script freezes, resizes or
    merges parameters through `trainer.model`, the policy is reloaded from that object before the engine next
    runs. The optimizer's state and the reference survive both that and any change of options.
    """

    policy: EngineModel

    def __init__(self, args: TrainingConfig, tokens: int, mesh: Mesh, images: ImageStore | None) -> None:
        self._kind, self._tokens = args.kind, tokens
        self._trust_remote_code, self._model_impl = args.trust_remote_code, args.model_impl
        self._policy_options = {
            "neftune_noise_alpha": args.neftune_noise_alpha,
            "freeze_vision_tower": args.freeze_vision_tower,
            "wants_own_loss": args.kind == "sft",
        }
        self._load_options = LoadOptions.for_training(
            args,
            lora_dropout=not getattr(args, "disable_dropout", False),
            mesh=mesh,
            router_aux_loss_coef=args.router_aux_loss_coef,
            images=images,
        )
        self.reference: EngineModel | None = None
        self.critic: EngineModel | None = None  # PPO has one, unless the critic is a head on the policy.
        self.reward_model: EngineModel | None = None  # This is PRIME's process reward model.
        self.teachers: list[EngineModel] = []
        self.teacher_names: list[str] = []
        self.functions: dict[str, Any] = {}  # These are a user's `policy_loss` and `advantages`.
        self._trained_policy: Callable[[], EngineModel | None] = lambda: None
        self._engine: _engine.Trainer | None = None
        self._options: Mapping[str, Any] = {}
        self._state = _engine.TrainingState()
        self._initial_weights: InitialWeights | None = None
        self._reference_edits: WeightEdits | None = None
        self._teacher_edits: list[WeightEdits] = []
        # For each model that trains, these are the parameters that were frozen at any time in this run.
        self._ever_frozen: list[set[str]] = [set(), set()]
        self._skipped: set[str] = set()  # A callback has taken these parameters out of the coming update.
        self._reference_view: tuple[list[int], Any] = [], None
        self.is_training = False
        self._trained_before_reset = False  # The policy trained before `_state` was replaced.

    @property
    def loaded(self) -> list[EngineModel]:
        return [
            model
            for model in (self.policy, self.reference, self.critic, self.reward_model, *self.teachers)
            if model
        ]

    @property
    def context_length(self) -> int:
        """The shortest context of any of the models."""
        return min(model.source.context_length for model in self.loaded)

    @property
    def is_policy_trained(self) -> bool:
        """Whether the policy is still the one that the latest call of `train` used."""
        return self._trained_policy() is self.policy

    def mark_policy_trained(self) -> None:
        self._trained_policy = weakref.ref(self.policy)

    def module_for_callbacks(self) -> Any:
        """Returns None for an adapter if PEFT is not installed, since trackers work without a model."""
        return self.policy.module if self.policy.lora is None or importlib.util.find_spec("peft") else None

    def source_of(self, model: Any, init_kwargs: dict[str, Any] | None = None) -> ModelSource:
        return ModelSource.of(model, init_kwargs, self._trust_remote_code, self._model_impl)

    def load_policy(self, source: ModelSource, peft_config: Any, head: Head = "language") -> None:
        if source.has_dropout:
            notice("the dropout in the model's config is off during training")
        _require_adapter_if_4bit(source, peft_config)
        self._initial_weights = InitialWeights(source)
        # In these two of TRL's trainers, the balance loss is off unless the model's config turns it on.
        is_on = self._kind not in _REFERENCE_FREE or getattr(source.config, "output_router_logits", False)
        if not is_on and self._load_options.router_aux_loss_coef is None:
            self._load_options = dataclasses.replace(self._load_options, router_aux_loss_coef=0.0)
        self.policy = self._load(source, head, peft_config, **self._policy_options)
        if not self._load_options.is_meta:
            self._initial_weights.record(self.policy)
        self.policy.share_weights()

    def load_reference(
        self, model: Any, policy: ModelSource, init_kwargs: dict[str, Any] | None = None
    ) -> None:
        if model is None:
            return
        if model is policy.module:
            raise BurnishError("ref_model is the model itself, which will change: leave ref_model out.")
        self.reference = self._load(self.source_of(model, init_kwargs).copied(), "language", trainable=False)
        # On the general path the module itself computes, so its edits need no copying.
        if (module := self.reference.source.module) is not None and type(self.reference) is EngineModel:
            self._reference_edits = WeightEdits(module, self.reference.engine)

    def load_teacher(self, source: ModelSource) -> None:
        self.teachers.append(teacher := self._load(source.copied(), "language", trainable=False))
        if source.module is not None and type(teacher) is EngineModel:
            self._teacher_edits.append(WeightEdits(source.module, teacher.engine))

    def load_critic(self, model: Any) -> None:
        self.critic = self._load(self.source_of(model), "scores")
        self.critic.share_weights()

    def load_reward_model(
        self, model: Any, policy: ModelSource, peft_config: Any, **load_options: Any
    ) -> None:
        """Without a `model` of its own, PRIME's reward model starts as a copy of the policy."""
        if model is None or model is policy.module:
            self.reward_model = self._load(
                policy.copied(), "language", peft_config, copies_module=True, **load_options
            )
        else:
            self.reward_model = self._load(self.source_of(model), "language", **load_options)
            self.reward_model.share_weights()

    def replace_policy(self, module: Any) -> None:
        if self.is_training:
            raise BurnishError("trainer.model cannot be replaced during training.")
        before, earlier = self.policy, self.policy.source
        is_same_model = modules.base_of(module) is modules.base_of(before.module)
        # The module now has the dtype of the engine's weights, so the user's original dtype is carried over.
        source = dataclasses.replace(self.source_of(module), dtype=earlier.dtype)
        if source.name == earlier.files.name:
            source = dataclasses.replace(
                source,
                files=earlier.files,
                config_changes=earlier.config_changes,
                trust_remote_code=earlier.trust_remote_code,
            )
        self._engine = None
        initial = InitialWeights(source)
        # If every rank has the full model, one rank may change it alone, for example to save it merged.
        self.policy = self._load(
            source,
            self.policy.head,
            loads_on_all_ranks=self.policy.engine.is_distributed,
            **self._policy_options | {"freeze_vision_tower": False},
        )
        self.policy.share_weights()
        counts = [len(each.engine.quantized_weights(gathers=False)) for each in (before, self.policy)]
        if is_same_model and self.policy.lora and counts[1] < counts[0]:
            notice(
                "quantised weights of trainer.model were edited or cast, and are now held and saved decoded"
            )
        for name in before.engine.shapes() if is_same_model else ():
            if name.startswith("value_head."):  # The value head is not part of the module.
                self.policy.engine.assign(name, before.engine.gather(name))
        has_trained = self._state.has_trained or self._trained_before_reset
        is_continued = (
            has_trained and is_same_model and before.engine.vocab_size == self.policy.engine.vocab_size
        )
        keeps_base = before.lora is None or self.policy.lora is not None
        if is_continued and keeps_base and self.policy.can_run_snapshots_of(before):
            self._state.transfer_optimizer(before.engine, self.policy.engine)
            return
        # The state is reset for another model, and also after merging an adapter, which changes the frozen
        # weights that the reference shares.
        self._state, self._trained_before_reset = _engine.TrainingState(), is_continued
        if not is_continued:
            if has_trained:
                notice("this is another model, so the optimizer and the reference start afresh")
            self._initial_weights = initial
            initial.record(self.policy)

    def current_policy(self) -> EngineModel:
        if self.is_training:
            self.policy.sync_frozen()
        if self.policy.is_outdated(may_change_path=not self.is_training):
            if self.is_training:
                raise BurnishError(_CHANGED_IN_RUN.format("trainer.model"))
            self.replace_policy(self.policy.module)
        return self.policy

    def frozen(self) -> list[dict[str, bool]]:
        """For each model that trains, maps the parameters frozen in this run to whether they still are."""
        for model in self._trained():
            model.sync_frozen()
        pairs = zip(self._trained(), self._ever_frozen, strict=False)
        return [{name: name in model.frozen for name in sorted(ever | model.frozen)} for model, ever in pairs]

    def resume(self, frozen: list[dict[str, bool] | list[str]]) -> None:
        """Restores what `frozen` returned. Some checkpoints hold only a list of the frozen names."""
        for model, ever, stored in zip(self._trained(), self._ever_frozen, frozen, strict=False):
            flags = stored if isinstance(stored, dict) else dict.fromkeys(stored, True)
            model.set_frozen(flags)
            ever.update(flags)
        if self._initial_weights and self._initial_weights.is_checkpoint:
            self._initial_weights = None  # That checkpoint does not hold the run's initial weights.

    def sync_weight_edits(self) -> None:
        """Copies the weights that a callback may have edited to the bfloat16 copies and the frozen models."""
        for model in self._trained():
            model.engine.refresh()
        self._sync_frozen_models()

    def _sync_frozen_models(self) -> None:
        for edits in filter(None, [self._reference_edits, *self._teacher_edits]):
            edits.sync()

    def engine(self, options: Mapping[str, Any]) -> _engine.Trainer:
        """Returns the engine's trainer for these options, rebuilding it if they or the models changed."""
        policy = self.current_policy()
        if "reward_names" in options:
            options = policy.sampling(options) | {"teacher_names": self.teacher_names}
        if auxiliary := self.critic or self.reward_model:
            auxiliary.sync_frozen()
            if auxiliary.is_outdated():
                raise BurnishError(_CHANGED_IN_RUN.format("The critic or reward model"))
        if self._engine is None or options != self._options:
            self._load_reference_late(options)
            if self._engine is not None and self.is_training:
                self._engine.set_options(json.dumps(options))
            else:
                self._engine = None
                self._engine = self._make_engine(options)
            self._options = options
        if not self.is_training:
            self._sync_frozen_models()
        self._send_frozen()
        return self._engine

    @property
    def latest_engine(self) -> _engine.Trainer:
        """The engine's trainer without a check for changes, which is safe to use in the middle of a step."""
        assert self._engine
        return self._engine

    def reference_module(self) -> Any:
        """The reference as a transformers model that shares its weights. As in TRL, an adapter has none."""
        if not self.reference and (not self._state.has_reference or self.policy.lora is not None):
            return None
        if self.policy.engine.is_distributed:
            raise BurnishError(
                "The reference is sharded or pipelined, so no rank has it as trainer.ref_model."
            )
        if self.reference:
            if self._reference_edits:  # From here on, the module shares the engine's weights.
                self._reference_edits.sync()
                self._reference_edits = None
            return self.reference.module
        views = self._state.reference().parameters()
        addresses = [view.data_ptr() for view in views.values()]
        if addresses != self._reference_view[0]:
            self._reference_view = (
                addresses,
                modules.with_weights(self.policy.module, self.policy.parameters(), views),
            )
        return self._reference_view[1]

    def set_custom_update(self, update: Callable[[], None] | None) -> None:
        self._state.set_custom_update(update)

    @contextmanager
    def exposing_gradients(self) -> Iterator[None]:
        """For `on_pre_optimizer_step`. The update skips a parameter whose `.grad` was set to None."""
        with self.gradients_on_parameters(copies=True) as skipped:
            yield
        self._send_frozen(skipped)

    @contextmanager
    def gradients_on_parameters(
        self, *, without_skipped: bool = False, copies: bool = False
    ) -> Iterator[set[str]]:
        """Sets `.grad` on the policy's parameters, and afterwards copies back any that were replaced.

        The set that it yields then has the names of those that were set to None. `copies` is for code that
        may keep a gradient, since the engine uses its buffers again.
        """
        policy = self.policy
        gradients, named = policy.engine.gradients(), policy.parameters()
        left_out = policy.frozen | (self._skipped if without_skipped else set())
        parameters = {name: named[name] for name in gradients if name in named and name not in left_out}
        skipped: set[str] = set()
        for name, parameter in parameters.items():
            parameter.grad_dtype = torch.float32
            parameter.grad = gradients[name].clone() if copies else gradients[name]
        try:
            yield skipped
        finally:
            for name, parameter in parameters.items():
                if parameter.grad is None:
                    skipped.add(name)
                elif parameter.grad.data_ptr() != gradients[name].data_ptr():
                    gradients[name].copy_(parameter.grad)
                parameter.grad = None

    def _send_frozen(self, in_this_update: Iterable[str] = ()) -> None:
        self._skipped = set(in_this_update)
        for model, names in zip(self._trained(), self._ever_frozen, strict=False):
            names |= model.frozen
        self._state.set_frozen("policy", self.policy.frozen | self._skipped)
        for role, other in {"critic": self.critic, "reward_model": self.reward_model}.items():
            if other:
                self._state.set_frozen(role, other.frozen)

    def _make_engine(self, options: Mapping[str, Any]) -> _engine.Trainer:
        policy = self.policy
        if not policy.engine.shapes(only_trained=True):
            raise BurnishError(
                "No parameter of the model trains: turn requires_grad on for some, "
                "or load a PeftModel with is_trainable=True."
            )
        if (mesh := policy.load_options.mesh) and not policy.load_options.loads_on_all_ranks:
            mesh.ranks.broadcast_from_main(policy.engine.parameters())
        others = {"reference": self.reference, "critic": self.critic, "reward_model": self.reward_model}
        engines: dict[str, Any] = {role: model.engine for role, model in others.items() if model}
        engines |= {"teachers": [teacher.engine for teacher in self.teachers], **self.functions}
        return _engine.Trainer(self._kind, json.dumps(options), policy.engine, state=self._state, **engines)

    def _load_reference_late(self, options: Mapping[str, Any]) -> None:
        """Loads the initial weights as the reference when beta rises from 0 after some training."""
        state, weight = self._state, options.get("beta") or options.get("kl_coef")
        is_needed = (
            weight
            and not self.teachers
            and not (options.get("precompute_ref_log_probs") and state.has_trained)
        )
        has_trained = state.has_trained or self._trained_before_reset
        if self._kind in _REFERENCE_FREE:
            return
        if not is_needed or not has_trained or self.reference or state.has_reference:
            return
        load = partial(self._load, head="language", trainable=False)
        initial = self._initial_weights.load(load) if self._initial_weights else None
        if initial is None:
            raise BurnishError(
                "These options need a reference, but the model's weights from before training were not kept "
                "and are not in its files. Give beta (in PPO, kl_coef) a value above 0 from the start, "
                "however small."
            )
        state.set_reference(initial.engine, self.policy.engine)

    @contextmanager
    def training(self) -> Iterator[None]:
        self.is_training, self._ever_frozen = True, [set(), set()]
        self.drop_gathered_weights()
        try:
            yield
        finally:
            self.is_training = False
        for model in self._trained():
            if model.source.module is not None:
                model.gather()

    def drop_gathered_weights(self) -> None:
        """Discards gathered copies of sharded or pipelined weights, which are about to be out of date."""
        for model in self._trained():
            model.drop_gathered_weights()

    def _trained(self) -> list[EngineModel]:
        """The models whose modules a script can change.

        PRIME's copy of the policy has no module of its own.
        """
        auxiliary = self.critic or self.reward_model
        if auxiliary and auxiliary.source.module is not self.policy.source.module:
            return [self.policy, auxiliary]
        return [self.policy]

    def _load(self, source: ModelSource, head: Head, peft_config: Any = None, **changes: Any) -> EngineModel:
        load_options = dataclasses.replace(self._load_options, **changes)
        return load_model(
            source, load_options, head=head, labels=1, tokens=self._tokens, peft_config=peft_config
        )


def _require_adapter_if_4bit(source: ModelSource, peft_config: Any) -> None:
    is_4bit = source.quantization is not None and source.quantization.quant_type != "fp8"
    if is_4bit and peft_config is None and source.lora is None:
        raise BurnishError(
            "A model in 4 bits trains only through an adapter. Give a peft_config (use_peft), or train the "
            "unquantised model."
        )


class InitialWeights:
    """Reloads the weights that a model had before training, for a reference that is needed only later.

    It keeps no copy. It reads the model's files again, and checks that they still hold the same weights.
    """

    def __init__(self, source: ModelSource) -> None:
        # The adapter of a loaded PEFT model may not be in any file.
        has_files = source.files.name and not (source.module is not None and source.lora)
        self._source = dataclasses.replace(source.copied(), module=None) if has_files else None
        self._samples: dict[str, list[float]] = {}

    @property
    def is_checkpoint(self) -> bool:
        files = self._source and (self._source.adapter_files or self._source.files)
        return bool(files and files.is_local and files.find("checkpoint.json"))

    def record(self, model: EngineModel) -> None:
        if self._source:
            self._samples = _samples_of(model)

    def load(self, load: Callable[[ModelSource], EngineModel]) -> EngineModel | None:
        if self._source is None:
            return None
        try:
            model = load(self._source.copied())
        except BurnishError:
            return None
        return model if _samples_of(model).items() <= self._samples.items() else None


def _samples_of(model: EngineModel) -> dict[str, list[float]]:
    """Samples each tensor in bfloat16, since a frozen model may hold its weights in that dtype."""
    engine = model.engine
    return {
        name: engine.sample(name, sample_step(shape)).to(torch.bfloat16).tolist()
        for name, shape in engine.shapes().items()
    }
