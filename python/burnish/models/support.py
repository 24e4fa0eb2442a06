"""Checks that the engine computes exactly what transformers would for a model, or explains why not."""

import copy
import dataclasses
import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from burnish import _engine
from burnish.errors import BurnishError, UnsupportedModelError
from burnish.models import modules, patches
from burnish.models.config import ARCHITECTURE_KEYS, config_json
from burnish.models.quantized_parameters import imitate_layers, is_of_bitsandbytes

# These config fields do not change the result of training, or the trainers apply them.
_ACCEPTED_FIELDS = re.compile(
    r"\w+_token_id|\w+_pdrop|attention_dropout|summary_\w+|use_cache|initializer_range|pretraining_tp"
    r"|reorder_and_upcast_attn|transformers_version|architectures|output_hidden_states|return_dict|dtype"
    r"|chunk_size_feed_forward|id2label|label2id|problem_type"
    # The first only gives `no_rope_layers` its default, and the next two are for layers that dense Granite
    # lacks.
    r"|no_rope_layer_interval|mamba_\w+|time_step_limit|output_router_logits"
    # These are for images, which the native path is never given.
    r"|vision_\w+|\w+_token_index|mm_tokens_per_image|\w*projector_\w+|spatial_merge_size"
)
# The supported families do not declare these keys, but transformers' shared code reads them in any config.
UNSUPPORTED_KEYS = (
    *("attention_chunk_size", "per_layer_config", "kv_sharing_modes", "fusion_config"),
    *("text_config", "text_encoder", "decoder", "generator"),
)
# These choose other files to load, so they do not matter for a model that is already loaded.
UNSUPPORTED_FILE_KEYS = ("transformers_weights", "configuration_files")
_STANDARD_ATTENTION = re.compile(
    r"(paged\|)?(eager|sdpa|flex_attention|flash_attention_\d|kernels-community/(vllm-)?flash-attn.*)"
)
_REASONS_SHOWN = 4


def require_supported(model: Any, *, trust_remote_code: bool = False) -> None:
    """Raises `UnsupportedModelError`. `model` is a loaded model, or the config of one that is in files."""
    is_config = isinstance(model, PreTrainedConfig)
    config = model if is_config else model.config
    try:
        _engine.check_config(config_json(config))
    except _engine.Error as error:
        raise UnsupportedModelError(str(error)) from error
    file_reasons = _file_reasons(config, trust_remote_code) if is_config else ()
    _refuse(
        itertools.chain(_config_reasons(config), file_reasons),
        "Set model_impl to auto or, if the model works without that, set it to None in model_init_kwargs.",
    )
    _refuse(
        _code_reasons(config, None if is_config else model),
        "Set model_impl to transformers, or undo that. Give changes of the config to from_pretrained.",
    )


def why_unsupported(model: Any, *, trust_remote_code: bool = False) -> UnsupportedModelError | None:
    try:
        require_supported(model, trust_remote_code=trust_remote_code)
    except UnsupportedModelError as error:
        return error.with_traceback(None)
    return None


def is_supported(model: Any, *, trust_remote_code: bool = False) -> bool:
    return why_unsupported(model, trust_remote_code=trust_remote_code) is None


def _refuse(reasons: Iterable[str], advice: str) -> None:
    if found := list(dict.fromkeys(reasons)):
        more = f"; and {len(found) - _REASONS_SHOWN} more" if len(found) > _REASONS_SHOWN else ""
        raise UnsupportedModelError(
            f"The native path cannot compute this model exactly: {'; '.join(found[:_REASONS_SHOWN])}{more}.",
            advice,
        )


def has_standard_name(attention: str | None) -> bool:
    return not attention or _STANDARD_ATTENTION.fullmatch(attention) is not None


def has_standard_attention(config: PreTrainedConfig) -> bool:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = config._attn_implementation or "sdpa"
    return has_standard_name(name) and (
        "/" in name or patches.is_from_library(ALL_ATTENTION_FUNCTIONS.get(name))
    )


def _config_reasons(config: Any) -> Iterator[str]:
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    values = config.to_dict()
    if "text_config" in fields:
        del fields["text_config"], values["text_config"]
        yield from _config_reasons(config.text_config)
    for key, default in fields.items():
        if (
            key not in ARCHITECTURE_KEYS
            and not _ACCEPTED_FIELDS.fullmatch(key)
            and values.get(key, default) != default
        ):
            yield f"its config sets {key}"
    yield from (f"its config sets {key}" for key in UNSUPPORTED_KEYS if values.get(key))
    attention = config._attn_implementation
    if not has_standard_name(attention):
        yield f"its attn_implementation is {attention!r}, which is not one of transformers' own"


def _file_reasons(config: Any, trust_remote_code: bool) -> Iterator[str]:
    yield from (f"its config sets {key}" for key in UNSUPPORTED_FILE_KEYS if getattr(config, key, None))
    own_code = [name for name in getattr(config, "auto_map", None) or () if name.startswith("AutoModel")]
    if trust_remote_code and (own_code or "AutoConfig" in (getattr(config, "auto_map", None) or ())):
        yield "its config has an auto_map, so trust_remote_code would run the model's own code"


def _code_reasons(config: Any, model: Any) -> Iterator[str]:
    yield from patches.global_hooks()
    families = {each.model_type.removesuffix("_text") for each in (config, config.get_text_config())}
    # Importing a family's code takes seconds, and code that no one has imported cannot have been patched.
    if model is None and not any(
        f"transformers.models.{name}.modeling_{name}" in sys.modules for name in families
    ):
        return
    from burnish.models import comparison

    if has_standard_name(config._attn_implementation) and not has_standard_attention(config):
        yield f"transformers' attention function {config._attn_implementation or 'sdpa'!r} is replaced"
    expected = _expected_model(config, model)
    for kind in {patches.library_class(each) for each in (expected, expected.get_decoder())}:
        yield from patches.function_patches(kind)
    for kind, module in {type(module): module for module in expected.modules()}.items():
        if not patches.is_from_library(kind):
            yield f"transformers now builds the model with the class {kind.__name__}"
        yield from patches.class_patches(kind, patches.library_class(module))
    if model is not None:
        yield from comparison.differences(model, expected)


def _expected_model(config: Any, model: Any) -> Any:
    """Builds the model that the configs describe, without weights or PEFT's outer wrappers."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"  # Other implementations may need a package or a GPU.
    if model is None:
        classifier, lora = modules.names_classifier(config.architectures), None
    else:
        try:
            classifier, lora = modules.is_classifier(model), modules.split_adapter(model)[1]
        except BurnishError as error:  # It has several adapters.
            raise UnsupportedModelError(str(error)) from error
    if lora and lora.unsupported:
        raise UnsupportedModelError(lora.unsupported)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        expected = modules.empty_module(config, classifier=classifier)
        quantized = modules.quantized_parameters(model) if model is not None else {}
        layers = [
            name.removesuffix(".weight") for name, (_, each) in quantized.items() if is_of_bitsandbytes(each)
        ]
        imitate_layers(model, expected, layers)
        if lora is not None:
            modules.with_adapter(expected, lora, modules.adapter_name(model))
    return expected
