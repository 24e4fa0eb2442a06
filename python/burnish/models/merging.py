"""Prepares a model that has an adapter for a `peft_config` that is given with it."""

import dataclasses
from typing import Any

from burnish.errors import BurnishError
from burnish.models import modules
from burnish.models.general import loading, saving, structure
from burnish.models.lora import LoraSettings, matches, weighted_modules
from burnish.models.source import ModelSource
from burnish.notices import notice

_SHAPE = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "target_parameters", "rank_pattern"),
    *("alpha_pattern", "exclude_modules", "layers_to_transform", "layers_pattern"),
)


def for_new_adapter(source: ModelSource, peft_config: Any) -> tuple[ModelSource, Any]:
    """Returns the source and the `peft_config` to train with.

    An adapter that the config describes goes on training. Any other is merged into its base.
    """
    assert source.lora
    if _describes(LoraSettings.read(peft_config, has_weights=False), source.lora, source):
        notice("peft_config describes the adapter that the model already has, so that adapter is trained")
        if source.module is not None and not any(each.requires_grad for each in source.module.parameters()):
            added = structure.adapter_parameters(source.module)
            for parameter in source.module.parameters():
                parameter.requires_grad_(id(parameter) in added)
        return source, None
    if source.quantization or (source.module is not None and not hasattr(source.module, "merge_and_unload")):
        raise BurnishError(
            "The model already has an adapter, peft_config asks for another, and the first cannot be "
            "merged into this base. Leave out peft_config to train the first, or start from a merged model."
        )
    notice("the model's adapter is merged into its base, and peft_config adds a new one")
    module = source.module
    if module is None:
        module = loading.load_module(source, scores=source.is_classifier, bf16=False)
        module.generation_config = source.generation_config
        module = loading.with_adapter(module, source, source.lora)
    saving.require_mergeable(module)
    merged = module.merge_and_unload().requires_grad_(True)
    vars(merged).pop("peft_config", None)
    fresh = ModelSource.of(merged, None, source.trust_remote_code, source.model_impl)
    return dataclasses.replace(
        fresh, files=source.files, dtype=source.dtype, config_changes=source.config_changes
    ), peft_config


def _describes(wanted: LoraSettings, held: LoraSettings, source: ModelSource) -> bool:
    if any((getattr(wanted, name) or None) != (getattr(held, name) or None) for name in _SHAPE):
        return False
    if wanted.unsupported or held.unsupported:
        return wanted.given is held.given
    # PEFT replaces all-linear with the modules' names, and adds a classifier's head to modules_to_save.
    base = modules.meta_module(
        source.config, classifier=source.is_classifier, trust_remote_code=source.trust_remote_code
    )
    targets = [_targets(each.with_default_targets(source.config.model_type), base) for each in (wanted, held)]
    saved = [{*(each.modules_to_save or ())} - {"score", "classifier"} for each in (wanted, held)]
    return targets[0] == targets[1] and saved[0] == saved[1]


def _targets(lora: LoraSettings, base: Any) -> set[str]:
    weighted = weighted_modules(base)
    if lora.target_modules != "all-linear":
        return {name for name in weighted if matches(lora.target_modules, name)}
    is_linear = {name: type(each).__name__ in ("Linear", "Conv1D") for name, each in weighted.items()}
    return {name for name in weighted if is_linear[name]} - {"lm_head", "score"}
