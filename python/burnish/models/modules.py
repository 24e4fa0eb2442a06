"""Reads transformers' and PEFT's model objects, and points their parameters at the engine's weights."""

import copy
import dataclasses
import math
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import transformers
from torch.utils.dlpack import from_dlpack
from transformers import PreTrainedConfig

from burnish.errors import BurnishError
from burnish.models.lora import LoraSettings, disk_name
from burnish.models.nested import is_kept
from burnish.models.quantized_parameters import is_of_bitsandbytes, is_quantized, stored_form

# PEFT inserts these into a parameter's name: its wrappers, and the name of the adapter. Two adapters on one
# module's parameters are told apart by the inner one's wrapper.
_WRAPPING = re.compile(
    r"\.(base_layer(?!\.lora_)|token_adapter|original_module|modules_to_save\.[^.]+)|(?<=\.lora_[AB])\.[^.]+"
    r"|(?<=\.lora_magnitude_vector)\..+"
)
# The wrappers of torch.compile and of activation checkpointing keep their module under these names.
_INNER_MODULES = ("_orig_mod", "_checkpoint_wrapped_module")
_INNER_NAME = re.compile(rf"\b({'|'.join(_INNER_MODULES)})\.")
_NEED_WEIGHTS = ("forward", "generate", "state_dict", "save_pretrained", "push_to_hub", "merge_and_unload")


def auto_class(config: PreTrainedConfig, *, classifier: bool) -> Any:
    """A model that also reads images is loaded whole, as in TRL, so that saving it loses nothing."""
    if classifier:
        return transformers.AutoModelForSequenceClassification
    return (
        transformers.AutoModelForImageTextToText
        if reads_images(config)
        else transformers.AutoModelForCausalLM
    )


def reads_images(config: PreTrainedConfig) -> bool:
    if not config.sub_configs and "auto_map" not in vars(config):
        return False  # This saves importing the mapping.
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as NAMES

    return config.model_type in NAMES or "AutoModelForImageTextToText" in (
        getattr(config, "auto_map", None) or ()
    )


def empty_module(config: PreTrainedConfig, *, classifier: bool, trust_remote_code: bool = False) -> Any:
    """Builds a transformers model whose parameters are never initialised, and so take no memory."""
    from transformers.initialization import no_init_weights

    try:
        with no_init_weights():
            module = auto_class(config, classifier=classifier).from_config(
                config, trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        raise BurnishError(
            f"transformers cannot build this model: {str(error).partition(chr(10))[0]}"
        ) from error
    module.tie_weights()
    return module.eval()


def meta_module(config: PreTrainedConfig, *, classifier: bool, trust_remote_code: bool = False) -> Any:
    """Builds a model on the meta device, to read its names and shapes. `config` is left unchanged."""
    with torch.device("meta"):
        return empty_module(copy.deepcopy(config), classifier=classifier, trust_remote_code=trust_remote_code)


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise BurnishError("A model with an adapter is a PEFT object: run `pip install peft`.") from error
    return peft


def with_adapter(module: Any, lora: LoraSettings, name: str = "default") -> Any:
    """Wraps the model, in place, as PEFT would."""
    peft = import_peft()
    settings = dataclasses.replace(lora, base_model_init_kwargs=None).peft_settings(module.config.model_type)
    return peft.get_peft_model(module, peft.LoraConfig(**settings), adapter_name=name)


def add_modules_to_save(module: Any, names: Collection[str]) -> None:
    """Adds these modules to the `modules_to_save` of a PEFT model."""
    from peft.utils import ModulesToSaveWrapper

    base, adapter = base_of(module), adapter_name(module)
    config = module.peft_config[adapter]
    config.modules_to_save, config.ensure_weight_tying = [*(config.modules_to_save or ()), *names], False
    for name, child in list(base.named_modules()):
        if name.rpartition(".")[2] in names:
            base.set_submodule(name, ModulesToSaveWrapper(child, adapter))


def unwrapped(module: Any) -> Any:
    inner = next((module._modules[key] for key in _INNER_MODULES if key in module._modules), None)
    return module if inner is None else unwrapped(inner)


def base_of(module: Any) -> Any:
    return unwrapped(module.get_base_model() if hasattr(module, "get_base_model") else module)


def adapter_name(module: Any) -> str:
    return str(next(iter(module.peft_config)))


def names_classifier(class_names: Iterable[str] | None) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in class_names or ())


def is_classifier(module: Any) -> bool:
    return names_classifier(kind.__name__ for kind in type(base_of(module)).__mro__)


def split_adapter(module: Any) -> tuple[Any, LoraSettings | None]:
    """Returns the model and its adapter's settings. A PEFT model that was unloaded counts as its base."""
    configs = list(getattr(module, "peft_config", {}).values())
    has_lora = any(".lora_" in name for name, _ in module.named_parameters())
    if not configs or (not has_lora and configs[0].peft_type == "LORA"):
        return base_of(module), None
    if len(configs) > 1:
        raise BurnishError("The model has several adapters, and only one is supported: delete the others.")
    if is_merged(module):
        raise BurnishError("The model's adapter is merged into its base: call unmerge_adapter() first.")
    # Trainers switch dropout off in the layers, and leave the config as it was.
    rates = {getattr(layer, "p", 0.0) for name, layer in module.named_modules() if ".lora_dropout." in name}
    lora = LoraSettings.read(configs[0], has_weights=True)
    if len(rates) > 1:
        lora = dataclasses.replace(lora, unsupported="The adapter's layers differ in lora_dropout.")
    return unwrapped(module), dataclasses.replace(lora, lora_dropout=max(rates, default=0.0))


def is_merged(module: Any) -> bool:
    return any(getattr(layer, "merged_adapters", None) for layer in module.modules())


def base_tensors(module: Any) -> dict[str, torch.Tensor]:
    """Returns the weights without the adapter and without a tied head."""
    named, quantized = base_of(module).named_parameters(), quantized_parameters(module)
    tensors = {
        plain_name(name): parameter.detach()
        for name, parameter in named
        if not _is_adapter(name) and not is_quantized(parameter)
    }
    for name, (owner, parameter) in quantized.items():
        tensors |= stored_form(owner, parameter, name)
    return tensors


def parameter_owners(module: Any) -> dict[str, torch.nn.Module]:
    """Returns the module that has each parameter of the base, by the engine's name for the parameter."""
    return {
        plain_name(f"{path}.{name}"): owner
        for path, owner in base_of(module).named_modules()
        for name, parameter in owner._parameters.items()
        if parameter is not None and not _is_adapter(f"{path}.{name}")
    }


def quantized_parameters(module: Any) -> dict[str, tuple[torch.nn.Module, Any]]:
    """Returns each quantised parameter of the base with its module."""
    pairs = {
        name: (owner, owner._parameters[name.rpartition(".")[2]])
        for name, owner in parameter_owners(module).items()
    }
    return {name: pair for name, pair in pairs.items() if is_quantized(pair[1])}


def by_engine_name(module: Any) -> dict[str, torch.nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in _parameters(module) if not is_original(name)}


def has_tied_head(module: Any) -> bool:
    """Whether the head shares the embedding's memory, whatever the config says."""
    named = base_of(module).named_parameters()
    tensors: dict[str, torch.Tensor] = {
        plain_name(name): parameter for name, parameter in named if not _is_adapter(name)
    }
    embedding = next(value for name, value in tensors.items() if not is_kept(name))
    return tensors.get("lm_head.weight", embedding).data_ptr() == embedding.data_ptr()


def adapter_tensors(module: Any) -> dict[str, torch.Tensor]:
    return {
        disk_name(plain_name(name)): parameter.detach()
        for name, parameter in _parameters(module)
        if _is_adapter(name)
    }


def frozen_names(module: Any, *, adapted: bool) -> list[str]:
    """Returns the names of the trainable parameters that have `requires_grad` off."""
    named = list(base_of(module).named_parameters())
    unfrozen = [plain_name(name) for name, value in named if value.requires_grad and not _is_adapter(name)]
    if adapted and unfrozen:
        raise BurnishError(
            f"{unfrozen[0]} cannot train together with an adapter: name it in modules_to_save."
        )
    return [plain_name(name) for name, value in named if not value.requires_grad and not is_original(name)]


def alias_parameters(module: Any, views: Mapping[str, torch.Tensor]) -> dict[str, torch.nn.Parameter]:
    """Makes each parameter an alias of the engine's view of it.

    Returns the parameters that have no view, which are the originals that PEFT keeps for `modules_to_save`.
    """
    pointed = set()
    for name, parameter in list(_parameters(module)):
        if plain_name(name) in views and not is_original(name) and not is_of_bitsandbytes(parameter):
            if parameter in pointed:  # The config ties two weights that differ in the files.
                parameter = torch.nn.Parameter(parameter.detach())
                base_of(module).get_submodule(name.removesuffix(".weight")).weight = parameter
            # Views share their block's storage, so transformers would treat them as tied weights when it
            # saves. DLPack gives each view the same memory under a separate storage.
            parameter.data = from_dlpack(views[plain_name(name)])
            pointed.add(parameter)
    return {
        plain_name(name): value
        for name, value in base_of(module).named_parameters()
        if is_original(name) and value not in pointed and not is_kept(name)
    }


def with_weights(
    module: Any, parameters: Mapping[str, torch.nn.Parameter], views: Mapping[str, torch.Tensor]
) -> Any:
    """Returns a frozen copy of a model, in which each of `parameters` is an alias of the view of its name."""
    replaced = {
        id(parameter): torch.nn.Parameter(from_dlpack(views[name]), requires_grad=False)
        for name, parameter in parameters.items()
        if name in views
    }
    return copy.deepcopy(module, replaced).eval().requires_grad_(False)


def run_under_autocast(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """This is for a model whose trained weights are float32, and whose frozen ones have `dtype`."""
    base = base_of(module)
    autocast, forward = torch.autocast(device.type, dtype), forward_without_autocast(base)
    if isinstance(forward, types.MethodType):
        base.forward = types.MethodType(autocast(forward.__func__), forward.__self__)
    else:
        base.forward = autocast(forward)


def forward_without_autocast(module: Any) -> Any:
    forward = module.forward
    function = getattr(forward, "__func__", forward)
    if getattr(function, "__globals__", {}).get("__name__") != torch.autocast.__module__:
        return forward
    inner = function.__wrapped__
    return inner if function is forward else types.MethodType(inner, forward.__self__)


def placeholder_tensors(shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
    """Returns NaN tensors of these shapes, which take no memory and cannot be mistaken for weights."""
    return {name: torch.full((), math.nan).expand(shape) for name, shape in shapes.items()}


def block_weight_access(module: Any) -> Callable[[], None]:
    """Makes the methods that need the weights raise an error. Returns a function that undoes this."""
    owners = [vars(owner) for owner in {module, base_of(module)}]
    earlier = [{name: owner[name] for name in _NEED_WEIGHTS if name in owner} for owner in owners]
    for owner in owners:
        owner.update(dict.fromkeys(_NEED_WEIGHTS, _refuse))

    def undo() -> None:
        for owner, methods in zip(owners, earlier, strict=True):
            for name in _NEED_WEIGHTS:
                del owner[name]
            owner.update(methods)

    return undo


def require_weights(module: Any) -> None:
    if vars(module).get("forward") is _refuse:
        _refuse()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise BurnishError(
        "The model is sharded or pipelined, so trainer.model does not have its weights. On all ranks, call "
        "trainer.generate, trainer.save_model, or trainer.gather_model for a full copy."
    )


def fingerprint(module: Any, *, with_edits: bool) -> object:
    """Returns a value that changes when parameters are replaced, merged, resized or (`with_edits`) edited."""
    return [
        (
            plain_name(name),
            id(value) if is_quantized(value) else value.data_ptr(),
            with_edits and value._version,
        )
        for name, value in _parameters(module)
    ]


def trained_names(module: Any) -> set[str]:
    """Returns the engine's names of the parameters that have `requires_grad` on."""
    return {plain_name(name) for name, value in _text_parameters(module) if value.requires_grad}


def set_trained(module: Any, trained: Collection[str]) -> None:
    for name, parameter in _text_parameters(module):
        parameter.requires_grad_(plain_name(name) in trained and not is_original(name))


def _text_parameters(module: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
    return (pair for pair in base_of(module).named_parameters() if not is_kept(plain_name(pair[0])))


def named_parameters(module: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """Yields each parameter under all of its names, without the wrappers that `unwrapped` removes."""
    return ((_INNER_NAME.sub("", name), value) for name, value in _parameters(module))


def _parameters(module: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
    yield from base_of(module).named_parameters(remove_duplicate=False)


def plain_name(name: str) -> str:
    return _WRAPPING.sub("", _INNER_NAME.sub("", name))


def is_original(name: str) -> bool:
    return ".original_module." in name


def _is_adapter(name: str) -> bool:
    return ".lora_" in name or ".modules_to_save." in name
