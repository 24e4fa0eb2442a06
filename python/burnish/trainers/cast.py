"""The models that take part in a run, and the engine's trainer over them."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.errors import BurnishError
from burnish.models import LiveModel, Placement, Source
from burnish.models.live import Head
from burnish.notices import notice
from burnish.ranks.mesh import Mesh

_DROPOUTS = ("attention_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop")


class Cast:
    """The policy, and perhaps a reference and a `second` model: PPO's critic or PRIME's reward model.

    The engine lays out its buffers by what trains. So when a script freezes, resizes or merges parameters
    through `trainer.model`, the policy is loaded again from that object before the engine next runs.
    """

    policy: LiveModel

    def __init__(self, args: TrainingConfig, tokens: int, mesh: Mesh) -> None:
        self._kind, self._tokens = args.kind, tokens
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
        self._is_training = self._has_trained = False

    def load_policy(self, source: Source, peft_config: Any, head: Head = "language") -> None:
        if any(getattr(source.config, name, 0) for name in _DROPOUTS):
            notice("the dropout in the model's config is off during training")
        self.policy = self._load(source, head, peft_config)
        self.policy.hand_back()

    def load_reference(self, model: Any, policy: Source) -> None:
        if model is None:
            return
        if model is policy.module:
            raise BurnishError("ref_model is the model itself, which will change: leave ref_model out.")
        self.reference = self._load(Source.of(model).copied(), "language", trainable=False)

    def load_second(self, source: Source, head: Head, peft_config: Any = None, **placement: Any) -> LiveModel:
        self.second = self._load(source, head, peft_config, **placement)
        return self.second

    def replace_policy(self, module: Any) -> None:
        if self._is_training:
            raise BurnishError("trainer.model cannot be replaced during training.")
        earlier = self.policy.source
        # The module's own dtype is now that of the engine's weights, not the one that the user chose.
        source = dataclasses.replace(Source.of(module), dtype=earlier.dtype)
        if source.name == earlier.files.name:
            source = dataclasses.replace(source, files=earlier.files)
        self._engine = None
        # A rank that has the whole model may be the only one to change it, as for saving it merged.
        self.policy = self._load(source, self.policy.head, is_on_all_ranks=self.policy.engine.is_spread)
        self.policy.hand_back()

    def current_policy(self) -> LiveModel:
        if not self._is_training and self.policy.is_outdated():
            self.replace_policy(self.policy.module)
        return self.policy

    def engine(self, options: Mapping[str, Any]) -> _engine.Trainer:
        """The engine's trainer, made anew if a script has changed the policy's layout or the options."""
        policy = self.current_policy()
        if self._engine is None or (options != self._options and not self._is_training):
            if not policy.engine.shapes(only_trained=True):
                raise BurnishError(
                    "No parameter of the model trains: turn requires_grad on for some, "
                    "or load a PeftModel with is_trainable=True."
                )
            if (mesh := policy.placement.mesh) and not policy.placement.is_on_all_ranks:
                mesh.ranks.take_first_ranks(policy.engine.parameters())
            if self._has_trained:
                notice("the model or options changed, so the optimizer and the reference start afresh")
            self._engine, self._options = None, options
            reference, second = (model.engine if model else None for model in (self.reference, self.second))
            self._engine = _engine.Trainer(self._kind, json.dumps(options), policy.engine, reference, second)
        return self._engine

    @contextmanager
    def training(self) -> Iterator[None]:
        self._is_training = self._has_trained = True
        self.withhold()
        try:
            yield
        finally:
            self._is_training = False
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
