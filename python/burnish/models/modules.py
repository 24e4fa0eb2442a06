"""Reads transformers' and PEFT's model objects, and points their parameters at the engine's weights."""

import math
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import transformers
from torch.utils.dlpack import from_dlpack
from transformers import PreTrainedConfig

from burnish.errors import BurnishError
from burnish.models.lora import Lora, disk_name

# What PEFT puts into a parameter's name: its wrappers, and the name of the adapter.
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)|(?<=\.lora_[AB])\.[^.]+")
_NEED_WEIGHTS = ("forward", "generate", "state_dict", "save_pretrained", "push_to_hub", "merge_and_unload")


def empty_module(config: PreTrainedConfig, *, classifier: bool) -> Any:
    """A transformers model whose parameters are never written, and so take no memory."""
    from transformers.initialization import no_init_weights

    kind = (
        transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    )
    with no_init_weights():
        module = kind.from_config(config)
    module.tie_weights()
    return module.eval()


def with_adapter(module: Any, lora: Lora) -> Any:
    """Wraps the model, in place, as PEFT would."""
    try:
        import peft
    except ImportError as error:
        raise BurnishError("A model with an adapter is a PEFT object: run `pip install peft`.") from error
    return peft.get_peft_model(module, peft.LoraConfig(**lora.peft_settings(module.config.model_type)))


def base_of(module: Any) -> Any:
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def split_adapter(module: Any) -> tuple[Any, Lora | None]:
    """The model and its adapter's settings. A PEFT model that was unloaded counts as its base."""
    configs = list(getattr(module, "peft_config", {}).values())
    has_lora = any(".lora_" in name for name, _ in module.named_parameters())
    if not configs or (not has_lora and configs[0].peft_type == "LORA"):
        return base_of(module), None
    if len(configs) > 1:
        raise BurnishError("The model has several adapters, and only one is supported: delete the others.")
    if is_merged(module):
        raise BurnishError("The model's adapter is merged into its base: call unmerge_adapter() first.")
    return module, Lora.read(configs[0], has_weights=True)


def is_merged(module: Any) -> bool:
    return any(getattr(layer, "merged_adapters", None) for layer in module.modules())


def base_tensors(module: Any) -> dict[str, torch.Tensor]:
    """The weights without the adapter, a tied head left out."""
    named = base_of(module).named_parameters()
    return {_plain(name): parameter.detach() for name, parameter in named if not _is_adapter(name)}


def adapter_tensors(module: Any) -> dict[str, torch.Tensor]:
    return {
        disk_name(_plain(name)): parameter.detach()
        for name, parameter in _parameters(module)
        if _is_adapter(name)
    }


def frozen_names(module: Any, *, adapted: bool) -> list[str]:
    """The parameters that would train and have `requires_grad` off."""
    named = list(base_of(module).named_parameters())
    thawed = [_plain(name) for name, value in named if value.requires_grad and not _is_adapter(name)]
    if adapted and thawed:
        raise BurnishError(f"{thawed[0]} cannot train beside an adapter: name it in modules_to_save.")
    return [_plain(name) for name, value in named if not value.requires_grad and not _is_original(name)]


def point_at(
    module: Any, views: Mapping[str, torch.Tensor], trained: Collection[str]
) -> dict[str, torch.nn.Parameter]:
    """Makes each parameter an alias of its view.

    Returns those that have none: the originals that PEFT keeps beside the modules that it trains whole.
    """
    pointed = set()
    for name, parameter in list(_parameters(module)):
        if _plain(name) in views and not _is_original(name):
            if parameter in pointed:  # the config ties two weights that differ in the files
                parameter = torch.nn.Parameter(parameter.detach())
                base_of(module).get_submodule(name.removesuffix(".weight")).weight = parameter
            # Views share their block's storage, which transformers would take for tied weights when it
            # saves. DLPack gives the same memory under a storage of its own.
            parameter.data = from_dlpack(views[_plain(name)])
            parameter.requires_grad_(_plain(name) in trained)
            pointed.add(parameter)
    return {_plain(name): value for name, value in base_of(module).named_parameters() if value not in pointed}


def run_in_bfloat16(module: Any, device: torch.device) -> None:
    """Lets a model run whose trained weights are float32 and whose frozen ones are bfloat16."""
    base = base_of(module)
    base.forward = types.MethodType(torch.autocast(device.type, torch.bfloat16)(type(base).forward), base)


def stand_ins(shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
    """Tensors that take no memory, and cannot be mistaken for weights."""
    return {name: torch.full((), math.nan).expand(shape) for name, shape in shapes.items()}


def refuse_use(module: Any) -> Callable[[], None]:
    """Makes the methods that need the weights raise. Returns the function that undoes this."""
    owners = [vars(owner) for owner in {module, base_of(module)}]
    earlier = [{name: owner[name] for name in _NEED_WEIGHTS if name in owner} for owner in owners]
    for owner in owners:
        owner.update(dict.fromkeys(_NEED_WEIGHTS, _refuse))

    def undo() -> None:
        for owner, its in zip(owners, earlier, strict=True):
            for name in _NEED_WEIGHTS:
                del owner[name]
            owner.update(its)

    return undo


def require_weights(module: Any) -> None:
    if vars(module).get("forward") is _refuse:
        _refuse()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise BurnishError(
        "The model is spread over the ranks, so trainer.model does not have its weights. On all ranks, "
        "call trainer.generate, trainer.save_model, or trainer.gather_model for a whole copy."
    )


def fingerprint(module: Any, *, with_edits: bool) -> object:
    """Changes when a script freezes, replaces, merges or resizes parameters, and perhaps if it edits them."""
    parameters = [
        (name, value.data_ptr(), value.requires_grad, with_edits and value._version)
        for name, value in _parameters(module)
    ]
    return parameters, is_merged(module)


def _parameters(module: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
    yield from base_of(module).named_parameters(remove_duplicate=False)


def _plain(name: str) -> str:
    return _WRAPPING.sub("", name)


def _is_original(name: str) -> bool:
    return ".original_module." in name


def _is_adapter(name: str) -> bool:
    return ".lora_" in name or ".modules_to_save." in name
