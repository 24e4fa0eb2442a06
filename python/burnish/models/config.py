"""Reads a model's config.json, with the changes that `model_init_kwargs` ask for."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from burnish.errors import BurnishError

# These config keys determine what the engine computes.
ARCHITECTURE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rope_parameters", "original_max_position_embeddings", "is_causal"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "tie_word_embeddings"),
    *("n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function", "layer_norm_epsilon"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "add_cross_attention"),
    *("hidden_activation", "query_pre_attn_scalar", "final_logit_softcapping", "use_bidirectional_attention"),
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    *("shared_intermediate_size", "num_local_experts", "position_embedding_type", "no_rope_layers"),
    *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *(
        "norm_topk_prob",
        "decoder_sparse_step",
        "mlp_only_layers",
        "router_jitter_noise",
        "router_aux_loss_coef",
    ),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)
# When a config is read, each of these fills a list with an item for each layer.
_PATTERNS = {
    "sliding_window_pattern": "layer_types",
    "no_rope_layer_interval": "no_rope_layers",
    "full_attention_interval": "layer_types",
}
_KEPT_ROPE_KEYS = ["rope_theta", "partial_rotary_factor"]
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")


def config_json(config: PreTrainedConfig, **more: Any) -> str:
    """Infinity, which JSON lacks, becomes text."""
    return json.dumps(json.loads(json.dumps(config.to_dict() | more, default=str), parse_constant=str))


def architecture(config: PreTrainedConfig) -> dict[str, Any]:
    values = {key: copy.deepcopy(value) for key, value in vars(config).items() if key in ARCHITECTURE_KEYS}
    text = vars(config).get("text_config")
    return values | ({"text_config": architecture(text)} if isinstance(text, PreTrainedConfig) else {})


def parse_config(values: Mapping[str, Any], where: object) -> PreTrainedConfig:
    if values.get("model_type") not in CONFIG_MAPPING:
        raise BurnishError(
            f"{where} has model_type {values.get('model_type')!r}, which this transformers does not know. "
            "Upgrade transformers or, if the model has custom code, set trust_remote_code."
        )
    if values["model_type"] == "mistral" and "layer_types" in values:  # AutoConfig does the same.
        values = {**values, "model_type": "ministral"}
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[values["model_type"]].from_dict(
            json.loads(json.dumps(values), object_hook=_special_float)
        )
    except Exception as error:  # transformers' config checks raise many unrelated types.
        raise BurnishError(f"{where} is not a valid config: {error}") from error
    return config


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity and NaN as objects."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def overridden(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Returns a copy of the config with these values. None removes a key that is optional."""
    config = copy.deepcopy(config)
    if not (changes := dict(overrides)):
        return config
    for key, derived in _PATTERNS.items():
        if changes.get(key) is not None:
            raise BurnishError(f"{key} in model_init_kwargs would have no effect: give {derived} instead.")
    if isinstance(layers := changes.get("num_hidden_layers"), int):
        lists = {key: getattr(config, key, None) for key in _PATTERNS.values()}
        changes = {key: value[:layers] for key, value in lists.items() if value} | changes
    if getattr(config, "rope_parameters", None) and (
        rope := {key: changes.pop(key) for key in _ROPE_KEYS if key in changes}
    ):
        merge = _merged_layer_ropes if has_layer_ropes(config.rope_parameters) else _merged_rope
        changes["rope_parameters"] = merge(dict(config.rope_parameters), rope)
    if changes.pop("model_type", config.model_type) != config.model_type:
        raise BurnishError("model_init_kwargs cannot change model_type: leave it out.")
    for key in config.sub_configs:
        if isinstance(changes.get(key), Mapping):
            changes[key] = overridden(getattr(config, key), changes[key])
    if unknown := [key for key, value in changes.items() if value is not None and not hasattr(config, key)]:
        raise BurnishError(f"model_init_kwargs has options that this model lacks: {', '.join(unknown)}.")
    for key, value in changes.items():
        if value is None and not hasattr(type(config), key):
            vars(config).pop(key, None)
        elif value is not None or key in ARCHITECTURE_KEYS:
            try:
                setattr(config, key, value)
            except Exception as error:  # transformers' config checks raise many unrelated types.
                raise BurnishError(f"model_init_kwargs has an invalid {key}: {error}") from error
    if getattr(config, "rope_parameters", None):
        config.standardize_rope_params()
    try:
        copy.deepcopy(config).validate()  # Saving does this too, which would be after training.
    except Exception as error:  # transformers' config checks raise many unrelated types.
        names, cause = ", ".join(changes), " ".join(str(error).split())
        raise BurnishError(f"With {names} from model_init_kwargs, the config is invalid: {cause}") from error
    return config


def has_layer_ropes(rope_parameters: Mapping[str, Any]) -> bool:
    """Whether each type of layer has its own RoPE."""
    return any(isinstance(value, Mapping) for value in rope_parameters.values())


def _merged_layer_ropes(current: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A change that names no layer type is for full attention, as in the configs of transformers 4."""
    named = given.get("rope_parameters")
    by_type = dict(named) if isinstance(named, Mapping) and has_layer_ropes(named) else {}
    changes = {kind: {"rope_parameters": change} for kind, change in by_type.items()}
    if others := {key: value for key, value in given.items() if not (by_type and key == "rope_parameters")}:
        changes["full_attention"] = changes.get("full_attention", {}) | others
    if unknown := [kind for kind in changes if not current.get(kind)]:
        raise BurnishError(
            f"model_init_kwargs changes the RoPE of {', '.join(unknown)}, but the model's rope_parameters "
            f"are for {', '.join(current)}."
        )
    return current | {kind: _merged_rope(dict(current[kind]), change) for kind, change in changes.items()}


def _merged_rope(current: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Merges RoPE overrides.

    A new `rope_type` keeps only `rope_theta` and `partial_rotary_factor`, and other changes keep all the
    rest.
    """
    theta = {"rope_theta": given["rope_theta"]} if given.get("rope_theta") is not None else {}
    for key in ("rope_parameters", "rope_scaling"):
        change = (given[key] or {"rope_type": "default"}) if key in given else {}
        if not isinstance(change, Mapping):
            raise BurnishError(f"{key} in model_init_kwargs must be a dictionary, not {change!r}.")
        if kind := change.get("rope_type", change.get("type")):
            kept = (
                current
                if kind == current["rope_type"]
                else {name: current[name] for name in _KEPT_ROPE_KEYS if name in current}
            )
            current = {**kept, **change, "rope_type": kind}
        elif unused := [name for name in change if name not in current]:
            raise BurnishError(
                f"{key} in model_init_kwargs has {', '.join(unused)}, so it needs a rope_type."
            )
        else:
            current = {**current, **change}
    return current | theta


def with_older_rope_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Adds RoPE's older keys to a config.json, since transformers 4 silently ignores `rope_parameters`."""
    nested = {
        key: with_older_rope_keys(value)
        for key, value in values.items()
        if isinstance(value, dict) and "model_type" in value
    }
    return {**values, **nested, **_older_rope_keys(values.get("rope_parameters") or {}, values["model_type"])}


def _older_rope_keys(parameters: Mapping[str, Any], family: str) -> dict[str, Any]:
    if has_layer_ropes(parameters):
        # Only these families had a RoPE for each type of layer in transformers 4.
        if family not in ("gemma3_text", "gemma3n_text", "olmo3"):
            return {}
        keys = _older_rope_keys(parameters["full_attention"], family)
        return (
            keys
            if family == "olmo3"
            else keys | {"rope_local_base_freq": parameters["sliding_attention"]["rope_theta"]}
        )
    scaling = dict(parameters)
    keys = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    if family == "phi3" and scaling.get("rope_type") == "longrope":  # It takes exactly three keys.
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    return keys | (
        {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling} if scaling else {}
    )
