"""The models that take part in a run, and the engine's trainer over them."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.errors import BurnishError
from burnish.models import LiveModel, Placement, Source
from burnish.models.edits import WeightEdits
from burnish.models.heads import Head
from burnish.models.modules import base_of
from burnish.models.starting import StartingWeights
from burnish.notices import notice
from burnish.ranks.mesh import Mesh
from burnish.trainers.optimizer import gradients_shown

_CHANGED_IN_RUN = (
    "{} was changed in a way that needs it to be loaded again, which cannot be done in mid-run. A callback "
    "may edit weights in place, and freeze or unfreeze parameters that were trainable when training began. "
    "To unfreeze one later, leave it trainable and freeze it in on_train_begin."
)


class Cast:
    """The policy, and perhaps a reference and a `second` model: PPO's critic or PRIME's reward model.

    The engine lays out its buffers by what trains. So when a script freezes, resizes or merges parameters
    through `trainer.model`, the policy is loaded again from that object before the engine next runs. The
    optimizer's state and the reference outlive that, and any change of options.
    """

    policy: LiveModel

    def __init__(self, args: TrainingConfig, tokens: int, mesh: Mesh) -> None:
        self._kind, self._tokens = args.kind, tokens
        self._trust_remote_code = args.trust_remote_code
        self._placement = Placement(
            use_cpu=args.use_cpu,
            bf16=args.bf16,
            use_fused_kernels=args.use_fused_kernels,
            seed=args.seed,
            lora_dropout=not getattr(args, "disable_dropout", False),
            mesh=mesh,
        )
        self.reference: LiveModel | None = None
        self.second: LiveModel | None = None
        self._engine: _engine.Trainer | None = None
        self._options: Mapping[str, Any] = {}
        self._state = _engine.TrainingState()
        self._start: StartingWeights | None = None
        self._reference_edits: WeightEdits | None = None
        self._ever_frozen: list[set[str]] = [set(), set()]  # in this run, of the policy and the second model
        self.is_training = False
        self._had_trained = False  # under an earlier state

    @property
    def context_length(self) -> int:
        """The fewest positions that any of the models has."""
        return min(
            model.source.context_length for model in (self.policy, self.reference, self.second) if model
        )

    def source_of(self, model: Any) -> Source:
        return Source.of(model, None, self._trust_remote_code)

    def load_policy(self, source: Source, peft_config: Any, head: Head = "language") -> None:
        if source.has_dropout:
            notice("the dropout in the model's config is off during training")
        self._start = StartingWeights(source)
        self.policy = self._load(source, head, peft_config)
        self._start.record(self.policy)
        self.policy.hand_back()

    def load_reference(self, model: Any, policy: Source) -> None:
        if model is None:
            return
        if model is policy.module:
            raise BurnishError("ref_model is the model itself, which will change: leave ref_model out.")
        self.reference = self._load(self.source_of(model).copied(), "language", trainable=False)
        if (module := self.reference.source.module) is not None:
            self._reference_edits = WeightEdits(module, self.reference.engine)

    def load_second(self, source: Source, head: Head, peft_config: Any = None, **placement: Any) -> LiveModel:
        self.second = self._load(source, head, peft_config, **placement)
        return self.second

    def replace_policy(self, module: Any) -> None:
        if self.is_training:
            raise BurnishError("trainer.model cannot be replaced during training.")
        before, earlier = self.policy, self.policy.source
        is_same_model = base_of(module) is base_of(before.module)
        # The module's own dtype is now that of the engine's weights, not the one that the user chose.
        source = dataclasses.replace(Source.of(module), dtype=earlier.dtype)
        if source.name == earlier.files.name:
            source = dataclasses.replace(
                source,
                files=earlier.files,
                config_changes=earlier.config_changes,
                trust_remote_code=earlier.trust_remote_code,
            )
        self._engine = None
        start = StartingWeights(source)
        # A rank that has the whole model may be the only one to change it, as for saving it merged.
        self.policy = self._load(source, self.policy.head, is_on_all_ranks=self.policy.engine.is_spread)
        self.policy.hand_back()
        for name in before.engine.shapes() if is_same_model else ():
            if name.startswith("value_head."):  # The module has no place for it.
                self.policy.engine.assign(name, before.engine.gather(name))
        has_trained = self._state.has_trained or self._had_trained
        goes_on = has_trained and is_same_model and before.engine.vocab_size == self.policy.engine.vocab_size
        if goes_on and (before.lora is None or self.policy.lora is not None):
            self._state.move_optimizer(before.engine, self.policy.engine)
            return
        # Merging an adapter has changed the frozen weights that its reference shares.
        self._state, self._had_trained = _engine.TrainingState(), goes_on
        if not goes_on:
            if has_trained:
                notice("this is another model, so the optimizer and the reference start afresh")
            self._start = start
            start.record(self.policy)

    def current_policy(self) -> LiveModel:
        if self.is_training:
            self.policy.follow_freezing()
        if self.policy.is_outdated():
            if self.is_training:
                raise BurnishError(_CHANGED_IN_RUN.format("trainer.model"))
            self.replace_policy(self.policy.module)
        return self.policy

    def frozen(self) -> list[dict[str, bool]]:
        """For each model that trains, the parameters frozen in this run, and whether each still is."""
        for model in self._trained():
            model.follow_freezing()
        pairs = zip(self._trained(), self._ever_frozen, strict=False)
        return [{name: name in model.frozen for name in sorted(ever | model.frozen)} for model, ever in pairs]

    def resume(self, frozen: list[dict[str, bool]]) -> None:
        for model, ever, its in zip(self._trained(), self._ever_frozen, frozen, strict=False):
            model.set_frozen(its)
            ever.update(its)
        if self._start and self._start.is_checkpoint:
            self._start = None  # The run began before that checkpoint.

    def follow_edits(self) -> None:
        """Takes up the weights that a callback may have edited, in the bfloat16 copies and the reference."""
        for model in self._trained():
            model.engine.refresh()
        if self._reference_edits:
            self._reference_edits.follow()

    def engine(self, options: Mapping[str, Any]) -> _engine.Trainer:
        """The engine's trainer, under these options and over the models as a script has left them."""
        policy = self.current_policy()
        if "reward_names" in options:
            options = policy.sampling(options)
        if self.second:
            self.second.follow_freezing()
            if self.second.is_outdated():
                raise BurnishError(_CHANGED_IN_RUN.format("The critic or reward model"))
        if self._engine is None or options != self._options:
            self._load_reference_late(options)
            if self._engine is not None and self.is_training:
                self._engine.set_options(json.dumps(options))
            else:
                self._engine = None
                self._engine = self._make_engine(options)
            self._options = options
        if self._reference_edits and not self.is_training:
            self._reference_edits.follow()
        self._send_frozen()
        return self._engine

    @contextmanager
    def showing_gradients(self) -> Iterator[None]:
        with gradients_shown(self.policy) as dropped:
            yield
        self._send_frozen(dropped)

    def _send_frozen(self, in_this_update: Iterable[str] = ()) -> None:
        for model, names in zip(self._trained(), self._ever_frozen, strict=False):
            names |= model.frozen
        second = self.second.frozen if self.second else set()
        self._state.set_frozen({*self.policy.frozen, *in_this_update}, second)

    def _make_engine(self, options: Mapping[str, Any]) -> _engine.Trainer:
        policy = self.policy
        if not policy.engine.shapes(only_trained=True):
            raise BurnishError(
                "No parameter of the model trains: turn requires_grad on for some, "
                "or load a PeftModel with is_trainable=True."
            )
        if (mesh := policy.placement.mesh) and not policy.placement.is_on_all_ranks:
            mesh.ranks.take_first_ranks(policy.engine.parameters())
        reference, second = (model.engine if model else None for model in (self.reference, self.second))
        return _engine.Trainer(self._kind, json.dumps(options), policy.engine, reference, second, self._state)

    def _load_reference_late(self, options: Mapping[str, Any]) -> None:
        """For options that need a reference only after some training, as when beta rises from 0."""
        state, weight = self._state, options.get("beta") or options.get("kl_coef")
        is_needed = weight and not (options.get("precompute_ref_log_probs") and state.has_trained)
        if (
            not is_needed
            or self.reference
            or state.has_reference
            or not (state.has_trained or self._had_trained)
        ):
            return
        load = partial(self._load, head="language", trainable=False)
        start = self._start.load(load) if self._start else None
        if start is None:
            raise BurnishError(
                "These options need a reference, but the model's weights from before training were not kept "
                "and are not in its files. Give beta (in PPO, kl_coef) a value above 0 from the start, "
                "however small."
            )
        state.set_reference(start.engine, self.policy.engine)

    @contextmanager
    def training(self) -> Iterator[None]:
        self.is_training, self._ever_frozen = True, [set(), set()]
        self.withhold()
        try:
            yield
        finally:
            self.is_training = False
        for model in self._trained():
            if model.source.module is not None:
                model.gather()

    def withhold(self) -> None:
        """Copies of spread weights are about to be out of date."""
        for model in self._trained():
            model.withhold()

    def _trained(self) -> list[LiveModel]:
        """PRIME's copy of the policy came from the same object, which is not its own."""
        is_own = self.second and self.second.source.module is not self.policy.source.module
        return [self.policy, self.second] if self.second and is_own else [self.policy]

    def _load(self, source: Source, head: Head, peft_config: Any = None, **changes: Any) -> LiveModel:
        placement = dataclasses.replace(self._placement, **changes)
        return LiveModel(source, placement, head=head, labels=1, tokens=self._tokens, peft_config=peft_config)
