"""A model on the general path. Its transformers module computes, and the engine holds its weights."""

import copy
import dataclasses
import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from burnish import _engine
from burnish.errors import BurnishError
from burnish.models import modules, patches
from burnish.models.engine_model import EngineModel
from burnish.models.files import ModelFiles
from burnish.models.general import loading, saving, structure
from burnish.models.general.forward import Forward
from burnish.models.general.overrides import seeded
from burnish.models.general.probe import Probe
from burnish.models.general.runner import ModuleRunner
from burnish.models.general.traits import find_traits, hidden_size
from burnish.models.loading import check_kind, choose_adapter, has_new_tokens, stored_value_head
from burnish.notices import notice


class GeneralModel(EngineModel):
    """Takes `EngineModel`'s arguments. The module always exists, and a loaded one is used in place."""

    _code: object

    def _load_source(self, labels: int | None, tokens: int, peft_config: Any) -> None:
        source, options = self.source, self.load_options
        check_kind(source, self.head, labels)
        self.lora = choose_adapter(source, peft_config, scores=self.is_classifier, tokens=0, is_native=False)
        self._stored = source.copied()
        with seeded(options.seed, torch.device("cpu")):
            self._module = self._prepared_module(
                tokens, _engine.computes_in_bfloat16(json.dumps(options.engine_options()))
            )
        base = modules.base_of(self._module)
        self.config, self._weights = base.config, structure.named_weights(self._module)
        self._require_trained_weights_saved()
        tensors = {name: parameter.detach() for name, parameter in self._weights.items()}
        if options.mesh and source.module is not None and options.loads_on_all_ranks:
            options.mesh.ranks.broadcast_from_main(tensors)
        if self.head == "language_and_value":
            tensors |= stored_value_head(source)

        in_float32 = structure.kept_in_float32(self._module)
        parameters = list(self._weights.values())
        self._runner = runner = ModuleRunner(parameters, [id(each) in in_float32 for each in parameters])
        runner.has_adapter_dropout, runner.neftune_noise_alpha = (
            options.lora_dropout,
            options.neftune_noise_alpha,
        )
        runner.unblocked = _weakly(self.unblocked)
        engine_options = options.engine_options() | {
            "head": self.head,
            "num_labels": base.config.num_labels or 1,
        }
        mesh = options.mesh.engine if options.mesh else None
        self.engine = _engine.Model.of_module(
            runner, json.dumps(self._spec()), json.dumps(engine_options), tensors, mesh
        )
        self._find_traits()
        if self.engine.is_distributed:
            self._bind_placeholders()
        else:
            self._bind_module(self.engine.parameters())

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return self._weights

    def can_run_snapshots_of(self, earlier: EngineModel) -> bool:
        """A snapshot on the general path runs the same module with its own weights."""
        return not isinstance(earlier, GeneralModel) or _identities(earlier._weights) == _identities(
            self._weights
        )

    def sync_frozen(self) -> None:
        flags = {name: parameter.requires_grad for name, parameter in self._weights.items()}
        self.frozen = {name for name in self._trained() | self.frozen if not flags[name]}

    def is_outdated(self, *, may_change_path: bool = False) -> bool:
        """Changes to the module's code only need the probe again. Changes to its weights need loading."""
        self._sync_generation_config()
        wanted = {name for name, parameter in self._weights.items() if parameter.requires_grad}
        if self._take_fingerprint() != self._fingerprint or (
            self.load_options.trainable and wanted != self._trained()
        ):
            self._require_gathered()
            return True
        if self._code != _code_of(self._module):
            self._find_traits()
            self._code = _code_of(self._module)
        return False

    @contextmanager
    def unblocked(self) -> Iterator[None]:
        """Lets the engine call a sharded model, which refuses everyone else."""
        if not self._unblock_module:
            yield
            return
        self._unblock_module()
        try:
            yield
        finally:
            self._unblock_module = modules.block_weight_access(self._module)

    def base_names(self) -> list[str]:
        added = structure.adapter_parameters(self._module)
        return [name for name, parameter in self._weights.items() if id(parameter) not in added]

    def read_weights(self, files: ModelFiles) -> Mapping[str, torch.Tensor]:
        """transformers renames and stacks some models' tensors as it loads them."""
        stored = super().read_weights(files)
        if stored.keys() >= set(self.base_names()):
            return stored
        module = loading.load_module(self._stored, scores=self.source.is_classifier, bf16=True, files=files)
        return {name: one.detach() for name, one in module.named_parameters(remove_duplicate=False)}

    def require_mergeable(self) -> None:
        if self.lora is not None:
            saving.require_mergeable(self._module)

    def gather_for_saving(self, *, merged: bool, is_base: bool = False) -> Callable[[Path], None]:
        """All ranks of a sharded model call this. The result writes the files, on the main process."""
        if merged:
            self.require_mergeable()
        is_adapter = self.lora is not None and not merged and not is_base
        names = set(self._weights) - (
            set(self.base_names()) - self._trained() - self.frozen if is_adapter else set()
        )
        weights = {name: self.engine.gather_exact(name) for name in self._weights if name in names}

        def write(folder: Path) -> None:
            with self.unblocked():
                if self.lora is not None and is_adapter:
                    saving.write_adapter(self._module, weights, folder, self.lora)
                else:
                    dtype, kept = getattr(torch, self.source.dtype), self.source.kept_weights()
                    saving.write_model(self._module, weights, folder, dtype, merged=merged, kept=kept)
            if not self.is_classifier:
                self.source.generation_config.to_json_file(folder / "generation_config.json")

        return write

    def _prepared_module(self, tokens: int, bf16: bool) -> Any:
        source, options, lora = self.source, self.load_options, self.lora
        if source.module is None:
            module = loading.load_module(source, scores=self.is_classifier, bf16=bf16)
            module.generation_config = source.generation_config
            self.source = dataclasses.replace(source, config=module.config)
        else:
            module = copy.deepcopy(source.module) if options.copies_module else source.module
        is_new = lora is not None and not (source.module is not None and source.lora)
        if lora and options.trainable and source.lora is None and has_new_tokens(source, tokens):
            notice(
                "the tokenizer has new tokens, so the embedding and head are trained along with the adapter"
            )
            self.lora = lora = lora.with_modules_to_save(*loading.table_names(module))
        loading.grow_vocabulary(module, tokens)
        if lora and is_new:
            module = loading.with_adapter(module, source, lora)
        if options.freeze_vision_tower:
            if (encoder := structure.image_encoder(module)) is None:
                raise BurnishError(f"freeze_vision_tower is set, but {source.name!r} has no vision tower.")
            encoder.requires_grad_(False)
        return module

    def _require_trained_weights_saved(self) -> None:
        settings = next(iter(getattr(self._module, "peft_config", {}).values()), None)
        trains_biases = getattr(settings, "bias", "none") != "none"
        for name in self.base_names() if settings and self.load_options.trainable else ():
            if self._weights[name].requires_grad and not (trains_biases and name.endswith(".bias")):
                raise BurnishError(
                    f"{name} cannot train together with an adapter: name it in modules_to_save."
                )

    def _spec(self) -> dict[str, Any]:
        base, decayed = modules.base_of(self._module), structure.decayed(self._module)
        config, head = (
            base.config.get_text_config(),
            None if self.is_classifier else base.get_output_embeddings(),
        )
        names = {id(parameter): name for name, parameter in self._weights.items()}
        weight, bias = (names.get(id(getattr(head, part, None)), "") for part in ("weight", "bias"))
        tables = {id(each.weight) for each in base.modules() if isinstance(each, torch.nn.Embedding)}
        has_position_table = not getattr(config, "rope_parameters", None) and self.source.has_context_length
        return {
            "weights": [
                {
                    "name": name,
                    "shape": one.shape,
                    "trainable": one.requires_grad,
                    "decays": id(one) in decayed or name == weight,
                    "is_table": id(one) in tables or name == weight,
                }
                for name, one in self._weights.items()
            ],
            "head_weight": weight,
            "head_bias": bias,
            "vocabulary": len(base.get_input_embeddings().weight)
            if self.is_classifier or not weight
            else len(self._weights[weight]),
            "input_vocabulary": len(base.get_input_embeddings().weight),
            "hidden": hidden_size(base),
            "max_positions": self.source.context_length if has_position_table else 0,
            "pad_token": getattr(config, "pad_token_id", None),
        }

    def _find_traits(self) -> None:
        engine, options, runner = self.engine, self.load_options, self._runner
        device, dtype = torch.device(engine.device), self.dtype
        with self.unblocked():
            forward = Forward(self._module, device, is_classifier=self.is_classifier, images=options.images)
            runner.attach(
                forward,
                Probe(forward, self.source.context_length, use_fused_kernels=options.use_fused_kernels),
            )
        weights = [engine.gather(name).to(device, dtype) for name in self._weights]
        traits = find_traits(
            runner,
            weights,
            wants_own_loss=options.wants_own_loss,
            router_aux_loss_coef=options.router_aux_loss_coef if options.trainable else 0,
        )
        if self.head == "language_and_value" and not traits["has_fused_head"]:
            raise BurnishError(
                f"A value head cannot be added to this model, because "
                f"{runner.probe.failures['the fused head']}. Give PPO a value_model."
            )
        engine.set_traits(json.dumps(traits))

    def _set_trained(self) -> None:
        trained = self._trained()
        for name, parameter in self._weights.items():
            parameter.requires_grad_(name in trained)

    def _bind_module(self, views: dict[str, torch.Tensor], *, are_placeholders: bool = False) -> None:
        trainable = self.engine.shapes(only_trained=True)
        for name, parameter in self._weights.items():
            parameter.grad, parameter.data = None, from_dlpack(views[name])
            if name in trainable:
                parameter.grad_dtype = torch.float32
        self._set_trained()
        device = next(iter(views.values())).device
        if len({view.dtype for view in views.values()}) > 1:
            modules.run_under_autocast(self._module, device, self.dtype)
        self._module.to(device)
        self._fingerprint, self._code = self._take_fingerprint(), _code_of(self._module)

    def _take_fingerprint(self) -> object:
        with_edits = self.engine.is_distributed
        return [(id(one), one.data_ptr(), with_edits and one._version) for one in self._module.parameters()]


def _identities(weights: Mapping[str, torch.nn.Parameter]) -> list[tuple[str, int, torch.Size]]:
    return [(name, id(parameter), parameter.shape) for name, parameter in weights.items()]


def _code_of(module: Any) -> object:
    """Returns a value that changes with the module's structure, its hooks, its methods and its config."""
    parts = [
        (
            id(each),
            type(each),
            type(each).forward,
            "forward" in vars(each)
            and patches.is_from_library(vars(each)["forward"]) is False
            and id(vars(each)["forward"]),
            *patches.module_hooks(each),
        )
        for each in module.modules()
    ]
    hooks = [hook for parameter in module.parameters() for hook in patches.gradient_hooks(parameter)]
    base = modules.base_of(module)
    return (
        parts,
        hooks,
        list(patches.global_hooks()),
        id(vars(base).get("_loss_function")),
        repr(vars(base.config.get_text_config())),
    )


def _weakly(method: Callable[[], Any]) -> Callable[[], Any]:
    """The garbage collector cannot see that the engine holds the runner, so no cycle may pass through it."""
    reference = weakref.WeakMethod(method)
    return lambda: (reference() or nullcontext)()
