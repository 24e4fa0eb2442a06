"""A model whose weights the engine holds, and the transformers object that shares them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from burnish import _engine
from burnish.errors import BurnishError
from burnish.models import modules
from burnish.models.adapting import choose_adapter, resolve_adapter, stored_rows
from burnish.models.source import Source, config_json
from burnish.models.tensors import Tensors, find_tensor
from burnish.ranks.mesh import Mesh

Head: TypeAlias = Literal["language", "scores", "language_and_value"]


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs. `bf16` of None leaves the precision to the hardware."""

    use_cpu: bool = False
    bf16: bool | None = None
    use_fused_kernels: bool = True
    seed: int = 0
    trainable: bool = True
    lora_dropout: bool = True
    mesh: Mesh | None = None
    is_on_all_ranks: bool = True  # whether the others are loading it now too

    def engine_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("bf16", "use_fused_kernels", "seed", "trainable")}
        return options | {"device": "cpu" if self.use_cpu else _engine.best_device()}


class LiveModel:
    """`engine` holds the one copy of the weights, and `module` is a transformers or PEFT model over them.

    `tokens` is the tokenizer's size, to which the embedding grows if it is smaller. `labels` is the number
    of scores that a "scores" head must give, or None for as many as it has.

    If the model is spread over ranks, `module` has a copy of the weights after `gather`, and else none.
    """

    def __init__(
        self,
        source: Source,
        placement: Placement,
        *,
        head: Head = "language",
        labels: int | None = None,
        tokens: int = 0,
        peft_config: Any = None,
    ) -> None:
        self.source, self.placement, self.head = source, placement, head
        self.config = source.config
        self._module: Any = None
        self._fingerprint: object = None
        self._lift_refusals: Callable[[], None] | None = None
        adapter = source.adapter()
        self._fit_head(adapter, labels)
        rows = stored_rows(adapter, "model.embed_tokens", "transformer.wte", "lm_head") or 0
        vocab_size = max(self.config.vocab_size, tokens, rows)
        grown = vocab_size > self.config.vocab_size
        self.lora = choose_adapter(source, peft_config, scores=self.is_classifier, grown=grown)
        self.engine = self._load(adapter, vocab_size)

    @property
    def is_classifier(self) -> bool:
        return self.head == "scores"

    @property
    def module(self) -> Any:
        """Made at first use, since most runs never ask for it."""
        if self._module is None:
            if self.engine.is_spread:
                self._show_stand_ins()
            else:
                self._show(self.engine.parameters())
        return self._module

    def gather(self) -> Any:
        """`module`, with the weights as they are now. If they are spread, all ranks must call this."""
        module, mesh = self.module, self.placement.mesh
        if self._lift_refusals and mesh:
            mesh.ranks.meet("gathering the model")
            # A host that could hold the model as it was loaded may have no room for it in float32.
            narrow = {} if self.source.dtype == "float32" else {"dtype": getattr(torch, self.source.dtype)}
            views = {name: self.engine.gather(name).to(**narrow) for name in self.engine.shapes()}
            self._lift_refusals()
            self._lift_refusals = None
            self._show(views)
        return module

    def withhold(self) -> None:
        """The weights are about to change, so a copy of them must go."""
        if self.engine.is_spread and self._module is not None and not self._lift_refusals:
            self._show_stand_ins()

    def hand_back(self) -> None:
        """Points a model that the user loaded at the engine's weights, so that it receives the training."""
        if self.source.module is not None:
            _ = self.module

    def is_outdated(self) -> bool:
        """Whether a script has changed `module` in a way that the engine does not see."""
        if self._module is None or self._take_fingerprint() == self._fingerprint:
            return False
        if self._lift_refusals:
            raise BurnishError(
                "trainer.model was changed, but its weights are spread over the ranks. Call "
                "trainer.gather_model() on all of them first, or change the model before the trainer gets it."
            )
        return True

    def _take_fingerprint(self) -> object:
        return modules.fingerprint(self._module, with_edits=self.engine.is_spread)

    def _fit_head(self, adapter: Tensors | None, labels: int | None) -> None:
        source = self.source
        if source.is_classifier and not self.is_classifier:
            raise BurnishError(f"{source.name!r} is a sequence classifier, but a language model is needed.")
        if not self.is_classifier:
            return
        if source.module is not None and not source.is_classifier:
            raise BurnishError(
                "A reward or value model must be a sequence classifier: load it with "
                "AutoModelForSequenceClassification and num_labels=1, or give its name."
            )
        stored = (stored_rows(adapter, "score") or self.config.num_labels) if source.is_classifier else labels
        if stored is None:
            raise BurnishError(f"{source.name!r} has no head that scores: train one with `burnish reward`.")
        if labels not in (None, stored):
            raise BurnishError(f"{source.name!r} has {stored} labels: give a model with num_labels={labels}.")
        self.config.num_labels = stored

    def _load(self, adapter: Tensors | None, vocab_size: int) -> _engine.Model:
        stored_config = config_json(self.config, padding_idx=self.source.padding_idx)
        options = self.placement.engine_options()
        options.update(head=self.head, vocab_size=vocab_size)
        if self.is_classifier:
            options["num_labels"] = self.config.num_labels
        self.config.vocab_size = vocab_size
        if self.lora is not None:
            options["lora"] = resolve_adapter(self.lora, self.config, scores=self.is_classifier)
            if not self.placement.lora_dropout:
                options["lora"]["lora_dropout"] = 0.0
        adds_adapter = self.lora is not None and self.source.lora is None
        if self.source.module is not None and self.placement.trainable and not adds_adapter:
            options["frozen"] = modules.frozen_names(self.source.module, adapted=self.lora is not None)
        weights, mesh = self.source.weights(), self.placement.mesh
        if mesh and isinstance(weights, dict) and self.placement.is_on_all_ranks:
            mesh.ranks.take_first_ranks(weights | (adapter if isinstance(adapter, dict) else {}))
        return _engine.Model(
            stored_config, json.dumps(options), weights, adapter, mesh.engine if mesh else None
        )

    def _show_stand_ins(self) -> None:
        self._show(modules.stand_ins(self.engine.shapes()))
        self._lift_refusals = modules.refuse_use(self._module)

    def _show(self, views: dict[str, torch.Tensor]) -> None:
        is_new = self._module is None
        module = self._make_module() if is_new else self._module
        originals = modules.point_at(module, views, trained=self.engine.shapes(only_trained=True))
        if is_new and self.source.module is None:
            self._read_originals(originals, module.base_model_prefix)
        device = next(iter(views.values())).device
        if len({view.dtype for view in views.values()}) > 1:
            modules.run_in_bfloat16(module, device)
        self._module = module.to(device)
        self._fingerprint = self._take_fingerprint()

    def _make_module(self) -> Any:
        source = self.source
        module = source.module
        if module is None:
            module = modules.empty_module(self.config, classifier=self.is_classifier)
            module.generation_config = source.generation_config
            module.get_input_embeddings().padding_idx = source.padding_idx
            self.config = module.config
        elif len(module.get_input_embeddings().weight) != self.engine.vocab_size:
            module.resize_token_embeddings(self.engine.vocab_size, mean_resizing=False)
        if self.lora is not None and not (source.module and source.lora):
            module = modules.with_adapter(module, self.lora)
        return module

    def _read_originals(self, originals: dict[str, torch.nn.Parameter], prefix: str) -> None:
        """Fills what PEFT runs when an adapter is switched off, and the engine does not list."""
        for name, parameter in originals.items():
            parameter.data.zero_()
            stored = find_tensor(self.source.weights(), name, name.removeprefix(f"{prefix}."))
            if stored is not None:
                parameter.data[: len(stored)] = stored


def load_classifier(
    source: Any, *, use_cpu: bool, bf16: bool | None, mesh: Mesh | None = None
) -> _engine.Model:
    """A sequence classifier that only scores, from a hub id, a folder, an adapter or a loaded model."""
    placement = Placement(use_cpu=use_cpu, bf16=bf16, trainable=False, mesh=mesh)
    return LiveModel(Source.of(source).copied(), placement, head="scores").engine
