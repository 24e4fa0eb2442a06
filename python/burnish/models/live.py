"""A model whose weights the engine holds, and the transformers object that shares them."""

import json
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from burnish import _engine
from burnish.errors import BurnishError
from burnish.models import modules
from burnish.models.adapting import choose_adapter, resolve_adapter, stored_rows
from burnish.models.source import Source, config_json
from burnish.models.tensors import Tensors, find_tensor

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

    def engine_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("bf16", "use_fused_kernels", "seed", "trainable")}
        return options | {"device": "cpu" if self.use_cpu else _engine.best_device()}


class LiveModel:
    """`engine` holds the one copy of the weights, and `module` is a transformers or PEFT model over them.

    `tokens` is the tokenizer's size, to which the embedding grows if it is smaller. `labels` is the number
    of scores that a "scores" head must give, or None for as many as it has.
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
            self._module = self._share_weights()
            self._fingerprint = modules.fingerprint(self._module)
        return self._module

    def hand_back(self) -> None:
        """Points a model that the user loaded at the engine's weights, so that it receives the training."""
        if self.source.module is not None:
            _ = self.module

    def is_outdated(self) -> bool:
        """Whether a script has changed `module` in a way that the engine does not see."""
        return self._module is not None and modules.fingerprint(self._module) != self._fingerprint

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
        return _engine.Model(stored_config, json.dumps(options), self.source.weights(), adapter)

    def _share_weights(self) -> Any:
        source, device = self.source, torch.device(self.engine.device)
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
        views = self.engine.parameters()
        originals = modules.point_at(module, views, trained=self.engine.gradients())
        if source.module is None:
            self._read_originals(originals, module.base_model_prefix)
        if len({view.dtype for view in views.values()}) > 1:
            modules.run_in_bfloat16(module, device)
        return module.to(device)

    def _read_originals(self, originals: dict[str, torch.nn.Parameter], prefix: str) -> None:
        """Fills what PEFT runs when an adapter is switched off, and the engine does not list."""
        for name, parameter in originals.items():
            parameter.data.zero_()
            stored = find_tensor(self.source.weights(), name, name.removeprefix(f"{prefix}."))
            if stored is not None:
                parameter.data[: len(stored)] = stored


def load_classifier(source: Any, *, use_cpu: bool, bf16: bool | None) -> _engine.Model:
    """A sequence classifier that only scores, from a hub id, a folder, an adapter or a loaded model."""
    placement = Placement(use_cpu=use_cpu, bf16=bf16, trainable=False)
    return LiveModel(Source.of(source).copied(), placement, head="scores").engine
