"""A model whose weights the engine holds, and the transformers object that shares them."""

import copy
import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.data.images import ImageStore
from burnish.errors import BurnishError, UnsupportedModelError
from burnish.mesh import Mesh
from burnish.models import modules, nested
from burnish.models.changes import ModuleSnapshot
from burnish.models.config import architecture, config_json
from burnish.models.files import ModelFiles
from burnish.models.loading import (
    Head,
    check_head_weights,
    check_kind,
    choose_adapter,
    require_native_layout,
    require_saved_modules,
    stored_rows,
    with_value_head,
)
from burnish.models.lora_targets import resolve_adapter
from burnish.models.quantized_parameters import DecodedOnUse, is_of_bitsandbytes, share_codes
from burnish.models.source import ModelSource
from burnish.models.support import why_unsupported
from burnish.models.tensors import Tensors, stored_tensors, with_vocabulary
from burnish.notices import notice

_ENGINE_OPTIONS = (
    "bf16",
    "bf16_stochastic_round",
    "optimizer_bytes_per_parameter",
    "use_fused_kernels",
    "seed",
    "trainable",
)


@dataclass(frozen=True)
class LoadOptions:
    """The device, precision and mesh that a model is loaded with. `bf16=None` lets the hardware decide."""

    use_cpu: bool = False
    bf16: bool | None = None
    fp16: bool = False  # This applies only on a GPU, and only where `engine_options` is told that it can.
    bf16_stochastic_round: bool = False
    optimizer_bytes_per_parameter: float = 8
    is_meta: bool = False  # The model has no weights, and stands for one on a GPU.
    use_fused_kernels: bool = True
    seed: int = 0
    trainable: bool = True
    lora_dropout: bool = True
    mesh: Mesh | None = None
    loads_on_all_ranks: bool = True  # This is False if only some ranks are loading the model.
    router_aux_loss_coef: float | None = None
    freeze_vision_tower: bool = False
    images: ImageStore | None = None

    # Only the general path uses the rest.
    neftune_noise_alpha: float | None = None
    wants_own_loss: bool = False  # This says whether terms that the model adds to its own loss count.
    copies_module: bool = False  # This leaves a loaded model free for another role.

    @property
    def has_images(self) -> bool:
        return self.images is not None and self.images.is_used

    @classmethod
    def for_training(cls, args: TrainingConfig, **others: Any) -> Self:
        return cls(
            use_cpu=args.use_cpu,
            bf16=args.bf16_stochastic_round or args.bf16,
            fp16=args.fp16,
            bf16_stochastic_round=args.bf16_stochastic_round,
            optimizer_bytes_per_parameter={"adamw_8bit": 2.04, "muon": 4}.get(args.optimizer_name or "", 8),
            is_meta=args.device_memory is not None,
            use_fused_kernels=args.use_fused_kernels,
            seed=args.seed,
            **others,
        )

    def engine_options(self, *, may_use_fp16: bool = False) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _ENGINE_OPTIONS}
        device = "meta" if self.is_meta else "cpu" if self.use_cpu else _engine.best_device()
        fp16 = self.fp16 and may_use_fp16 and device.startswith(("cuda", "meta"))
        if self.is_meta and self.bf16 is None:
            options["bf16"] = not fp16
        return options | {"device": device, "fp16": fp16}


class EngineModel:
    """A native model. `engine` owns the weights, and `module` is a transformers or PEFT view of them.

    `tokens` is the tokenizer's size, and a smaller embedding grows to it. `labels` is the number of outputs
    that a "scores" head must have, or None for any number.

    If the model is sharded or pipelined, `module` has no weights until `gather` copies them in.
    """

    def __init__(
        self,
        source: ModelSource,
        load_options: LoadOptions,
        *,
        head: Head = "language",
        labels: int | None = None,
        tokens: int = 0,
        peft_config: Any = None,
    ) -> None:
        self.source, self.load_options, self.head = source, load_options, head
        self.config = source.config
        self._module: Any = None
        self.frozen: set[str] = set()  # A script has frozen these trainable parameters.
        self._synced_flags: list[bool] = []
        self._fingerprint: object = None
        self._snapshot: ModuleSnapshot | None = None  # This is `module` when it last matched the engine.
        self._unblock_module: Callable[[], None] | None = None
        self._load_source(labels, tokens, peft_config)

    def _load_source(self, labels: int | None, tokens: int, peft_config: Any) -> None:
        source, load_options = self.source, self.load_options
        if source.unsupported:
            raise copy.copy(source.unsupported)
        if load_options.neftune_noise_alpha:
            raise UnsupportedModelError("The native path has no NEFTune.", "Unset neftune_noise_alpha.")
        reads_images = modules.reads_images(self.config)
        if load_options.freeze_vision_tower and not reads_images:
            raise BurnishError(f"freeze_vision_tower is set, but {source.name!r} has no vision tower.")
        check_kind(source, self.head, labels)
        if reads_images and (self.is_classifier or load_options.has_images):
            cause = "is used as a classifier" if self.is_classifier else "is given images"
            raise UnsupportedModelError(f"The native path runs only its language model, but it {cause}.")
        adapter = source.adapter()
        require_native_layout(adapter)
        weights: Tensors = {} if load_options.is_meta else source.weights()
        if not load_options.is_meta:
            check_head_weights(source, self.head, weights, adapter)
        if source.module is not None and not self.is_classifier:
            self.config.tie_word_embeddings = modules.has_tied_head(source.module)
        require_saved_modules(source, adapter, scores=self.is_classifier)
        tables = ("model.embed_tokens", "model.language_model.embed_tokens", "transformer.wte", "lm_head")
        text_config = source.text_config
        rows = stored_rows(adapter, *tables) or text_config.vocab_size
        if rows < text_config.vocab_size:  # The base was resized before the adapter trained.
            weights, text_config.vocab_size = with_vocabulary(weights, rows), rows
        trained_tokens = tokens if load_options.trainable else 0
        self.lora = choose_adapter(source, peft_config, scores=self.is_classifier, tokens=trained_tokens)
        self.engine = self._load(weights, adapter, max(tokens, rows))

    @property
    def is_classifier(self) -> bool:
        return self.head == "scores"

    @property
    def dtype(self) -> torch.dtype:
        """The compute dtype."""
        return torch.bfloat16 if self.engine.bf16 else torch.float16 if self.engine.fp16 else torch.float32

    @property
    def module(self) -> Any:
        """The transformers or PEFT model. It is built on first use, since most runs never need it."""
        if self._module is None:
            if self.engine.is_distributed:
                self._bind_placeholders()
            else:
                self._bind_module(self.engine.parameters())
        return self._module

    def gather(self) -> Any:
        """Returns `module` with the current weights. All ranks call this for a sharded or pipelined model."""
        module, mesh = self.module, self.load_options.mesh
        if self._unblock_module and mesh:
            mesh.ranks.barrier("gathering the model")
            # The copy uses the model's original dtype, since the host may have no room for it in float32.
            narrow = {} if self.source.dtype == "float32" else {"dtype": getattr(torch, self.source.dtype)}
            views = {name: self.engine.gather(name).to(**narrow) for name in self.engine.shapes()}
            self._unblock_module()
            self._unblock_module = None
            self._bind_module(views)
        return module

    def drop_gathered_weights(self) -> None:
        """Discards the copy that `gather` made, because the weights are about to change."""
        if self.engine.is_distributed and self._module is not None and not self._unblock_module:
            self._bind_placeholders()

    def share_weights(self) -> None:
        """Points a model that the user loaded at the engine's weights, so that training updates it."""
        if self.source.module is not None and not self.load_options.is_meta:
            _ = self.module

    def sampling(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Like `ModelSource.sampling`, but includes a script's later changes to `module`."""
        if self._module is None:
            return self.source.sampling(options)
        self._sync_generation_config()
        return dataclasses.replace(self.source, module=self._module).sampling(options)

    def sync_frozen(self) -> None:
        """Updates `frozen` from the module's `requires_grad` flags."""
        if self._snapshot and (flags := self._snapshot.read_requires_grad()) != self._synced_flags:
            self._synced_flags = flags
            self.frozen = (self._trained() | self.frozen) - modules.trained_names(self._module)

    def set_frozen(self, frozen: Mapping[str, bool]) -> None:
        """Freezes or unfreezes the named parameters."""
        self.sync_frozen()
        self.frozen = {name for name in self.frozen | frozen.keys() if frozen.get(name, True)}
        if self._module is not None:
            self._set_trained()

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """The parameters of `module`, by the engine's names."""
        return modules.by_engine_name(self.module)

    def base_names(self) -> list[str]:
        """The engine's names of the parameters that are no part of an adapter or a value head."""
        in_adapter = (
            "lora_A",
            "lora_B",
            "lora_magnitude_vector",
            "value_head",
            *((self.lora and self.lora.modules_to_save) or ()),
        )
        return [
            name
            for name in self.engine.shapes()
            if not any(f".{part}." in f".{name}." for part in in_adapter)
        ]

    def read_weights(self, files: ModelFiles) -> Mapping[str, torch.Tensor]:
        """Reads a saved base model's weights, for `stored_parts`."""
        return stored_tensors(files.weights())

    def stored_parts(
        self, stored: Mapping[str, torch.Tensor], name: str, *, or_tied: bool = True
    ) -> list[torch.Tensor]:
        """Finds the tensors that hold a parameter's rows, in order. There are none if it is missing."""
        for names in self.engine.stored_layouts(name):
            if all(each in stored for each in names):
                return [stored[each] for each in names]
        tables = [each for each in stored if each.endswith(("embed_tokens.weight", "wte.weight"))]
        return [stored[each] for each in tables[:1] if or_tied and name == "lm_head.weight"]

    def require_mergeable(self) -> None:
        """Every native adapter can be merged."""

    def gather_for_saving(self, *, merged: bool, is_base: bool = False) -> Callable[[Path], None] | None:
        """Returns None, because the engine writes a native model's weights itself."""
        return None

    def can_run_snapshots_of(self, earlier: "EngineModel") -> bool:
        """Whether a reference that was taken from `earlier` is still valid, now that this has replaced it."""
        return type(earlier) is EngineModel

    def is_outdated(self, *, may_change_path: bool = False) -> bool:
        """Whether a script has changed `module` so that it must be loaded again.

        Raises if that would need the general path, unless `may_change_path`.
        """
        if self.load_options.has_images and may_change_path and self.source.model_impl != "burnish":
            self._require_gathered()
            return True
        if (snapshot := self._snapshot) is None:
            return False
        if not snapshot.is_current():
            if reason := why_unsupported(self._module):
                if self.source.model_impl == "burnish" or not may_change_path:
                    raise reason
                self._require_gathered()
                return True
        elif snapshot.read_requires_grad() == snapshot.requires_grad:
            return False
        self._sync_generation_config()
        if (
            self._take_fingerprint() == self._fingerprint
            and modules.trained_names(self._module) == self._trained()
        ):
            self._snapshot = ModuleSnapshot(self._module, with_edits=self.engine.is_distributed)
            return False
        self._require_gathered()
        return True

    def _require_gathered(self) -> None:
        if self._unblock_module:
            raise BurnishError(
                "trainer.model was changed, but it is sharded or pipelined. Call trainer.gather_model() on "
                "all ranks first, or change the model before the trainer gets it."
            )

    def _set_trained(self) -> None:
        modules.set_trained(self._module, self._trained())

    def _trained(self) -> set[str]:
        """The names of the parameters of `module` that train. The value head is not part of `module`."""
        names = self.engine.shapes(only_trained=True)
        return {name for name in names if not name.startswith("value_head.")} - self.frozen

    def _sync_generation_config(self) -> None:
        if (config := getattr(self._module, "generation_config", None)) is not None:
            self.source = dataclasses.replace(self.source, generation_config=config)

    def _take_fingerprint(self) -> object:
        module, lora = modules.split_adapter(self._module)
        settings = lora and (lora.lora_alpha, lora.use_rslora, lora.lora_dropout, lora.alpha_pattern)
        pad_tokens = (
            module.get_input_embeddings().padding_idx,
            self.is_classifier and module.config.pad_token_id,
        )
        parameters = modules.fingerprint(module, with_edits=self.engine.is_distributed)
        return parameters, architecture(module.config), settings, pad_tokens

    def _load(self, weights: Tensors, adapter: Tensors | None, vocab_size: int) -> _engine.Model:
        module = self.source.module
        stored_config = config_json(self.config, padding_idx=self.source.padding_idx)
        overflows_float16 = self.config.model_type.startswith("gemma")
        options = self.load_options.engine_options(may_use_fp16=not overflows_float16)
        options["quantization"] = self._quantization_options()
        coefficient = self.load_options.router_aux_loss_coef
        options.update(head=self.head, vocab_size=vocab_size, router_aux_loss_coef=coefficient)
        if self.is_classifier:
            options["num_labels"] = self.config.num_labels
        if self.lora is not None:
            self.lora, options["lora"] = resolve_adapter(self.lora, self.config, scores=self.is_classifier)
            if not self.load_options.lora_dropout:
                options["lora"]["lora_dropout"] = 0.0
        self.config.get_text_config().vocab_size = vocab_size
        adds_adapter = self.lora is not None and self.source.lora is None
        if module is not None and self.load_options.trainable and not adds_adapter:
            frozen = modules.frozen_names(module, adapted=self.lora is not None)
            added = tuple(f"{name}.weight" for name in self._added_modules())
            options["frozen"] = [name for name in frozen if not name.endswith(added)]
        mesh = self.load_options.mesh
        if mesh and module is not None and isinstance(weights, dict) and self.load_options.loads_on_all_ranks:
            mesh.ranks.broadcast_from_main(weights | (adapter if isinstance(adapter, dict) else {}))
        if module is not None and isinstance(weights, dict):
            weights = self.source.kept_weights() | weights
        if self.head == "language_and_value":
            weights = with_value_head(self.source, weights)
        return _engine.Model(
            stored_config, json.dumps(options), weights, adapter, mesh.engine if mesh else None
        )

    def _quantization_options(self) -> dict[str, Any] | None:
        """The engine reads the format of stored weights from their tensors, if it is given any."""
        quantization = self.source.quantization
        if quantization is None or (quantization.is_stored and not self.load_options.is_meta):
            return None
        if not quantization.skip_modules:
            return quantization.engine_options([])
        module = modules.meta_module(self.config, classifier=self.is_classifier)
        options = quantization.engine_options([name for name, _ in module.named_modules()])
        if not self.is_classifier and "lm_head" not in options["skip_modules"]:
            notice(
                "llm_int8_skip_modules lacks lm_head, which transformers then quantises and Burnish does "
                "not: add it, so that both load the same base"
            )
        return options

    def _added_modules(self) -> list[str]:
        """The `modules_to_save` that were added to the adapter that the model came with."""
        before, now = (
            set(lora.modules_to_save or ()) if lora else set() for lora in (self.source.lora, self.lora)
        )
        return sorted(now - before)

    def _bind_placeholders(self) -> None:
        self._bind_module(modules.placeholder_tensors(self.engine.shapes()), are_placeholders=True)
        self._unblock_module = modules.block_weight_access(self._module)

    def _bind_module(self, views: dict[str, torch.Tensor], *, are_placeholders: bool = False) -> None:
        is_new = self._module is None
        module = self._make_module() if is_new else self._module
        originals = modules.alias_parameters(module, views)
        modules.set_trained(module, self._trained())
        is_empty = is_new and self.source.module is None
        if is_empty:
            self._load_original_modules(originals)
        first = next(iter(views.values()))
        device = first.device
        self._bind_quantized(module, first, gathers=not are_placeholders)
        nested.share_kept_weights(modules.by_engine_name(module), self.engine, device, is_empty=is_empty)
        if len({view.dtype for view in views.values()}) > 1:
            modules.run_under_autocast(module, device, self.dtype)
        self._module = module.to(device)
        self._fingerprint = self._take_fingerprint()
        self._snapshot = ModuleSnapshot(self._module, with_edits=self.engine.is_distributed)

    def _bind_quantized(self, module: Any, like: torch.Tensor, *, gathers: bool) -> None:
        weights = self.engine.quantized_weights(gathers)
        owners = modules.parameter_owners(module) if weights else {}
        if weights and (quantization := self.source.quantization) and quantization.quant_type != "fp8":
            modules.base_of(module).is_loaded_in_4bit = True
        for name, weight in weights.items():
            attribute = name.rpartition(".")[2]
            if not is_of_bitsandbytes(parameter := getattr(owners[name], attribute)):
                DecodedOnUse.place(
                    owners[name], attribute, like, weight=weight, quantization=self.source.quantization
                )
            elif not self.engine.is_distributed:
                stored = weight.stored()
                share_codes(parameter, stored, min(stored, key=len))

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
        elif added := self._added_modules():
            modules.add_modules_to_save(module, added)
        if self.load_options.freeze_vision_tower:
            modules.base_of(module).get_encoder(modality="image").requires_grad_(False)
        return module

    def _load_original_modules(self, originals: dict[str, torch.nn.Parameter]) -> None:
        """Loads PEFT's `original_module` weights, which it runs when the adapter is disabled."""
        weights = self.source.weights() if originals else {}
        stored = weights if isinstance(weights, dict) else stored_tensors(weights)
        for name, parameter in originals.items():
            parameter.data.zero_()
            if parts := self.stored_parts(stored, name, or_tied=False):
                value = torch.cat(parts).view(-1, *parameter.shape[1:])
                parameter.data[: len(value)] = value
