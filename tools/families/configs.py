"""Shrinks any model type's default config until the model has a few hundred thousand parameters."""

import dataclasses
from typing import Any

import transformers

VOCABULARY = 160
LAYERS = 4
# Every field that has one of these names gets the value. Windows and chunks are shorter than the test's rows.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size ori_vocab_size",
    32: """hidden_size n_embd d_model dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        input_embedding_size output_embedding_size attention_hidden_size lru_width expert_hidden_size""",
    48: """intermediate_size n_inner ffn_dim d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size dim_ff
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size mlp_intermediate_size
        block_ff_dim feed_forward_size prefix_dense_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        shared_experts_intermediate_size
        expert_ffn_hidden_size expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank""",
    8: """head_dim d_head dim_head kv_channels attention_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim
        rotary_dim global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size index_head_dim
        hidden_size_per_layer_input laurel_rank chunk_size mamba_chunk_size adapter_rank""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads index_n_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk
        top_k_experts num_experts_per_token""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers num_mtp_layers",
    12: """sliding_window sliding_window_size attention_chunk_size window_size attention_window_size
        index_topk""",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"
_VALUES: dict[str, Any] = {name: value for value, names in _SIZES.items() for name in names.split()}
_VALUES |= dict.fromkeys(_DEPTHS.split(), LAYERS)
_VALUES |= {"is_decoder": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VALUES |= dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "n_mamba_heads"], 8)
_FULL_KEYS = {"num_key_value_heads": 4}
# What the rules above cannot get right.
_BLT_PART = {"hidden_size_global": 32, "num_key_value_heads": 4}
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": 50, "encoder_config": _BLT_PART, "decoder_config": _BLT_PART},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "dots3_note": {"vision_config": {"adapter_in_dim": 32}, "audio_config": {"adapter_input_size": 32}},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"dim_model_base": 32, "scale_emb": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_tiny_values(kind, _EXCEPTIONS.get(model_type, {})))


def _tiny_values(kind: Any, exceptions: dict[str, Any]) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(kind)}
    try:
        default = kind()
    except Exception:  # A few configs have required fields.
        default = None
    values = {name: value for name, value in _VALUES.items() if name in names}
    if "kv_lora_rank" in names:
        values |= {name: value for name, value in _FULL_KEYS.items() if name in names}
    layers = getattr(default, "num_hidden_layers", None)
    for name in names - {"per_layer_config"}:
        value = vars(default).get(name) if default else None
        if isinstance(value, transformers.PreTrainedConfig):
            inner = exceptions.get(name, {}) | (
                {} if name != "text_config" else _EXCEPTIONS.get(value.model_type, {})
            )
            values[name] = _tiny_values(type(value), inner) | (
                {"model_type": value.model_type} if value.model_type else {}
            )
        elif isinstance(value, list | tuple) and len(value) == layers and layers > 1:
            values[name] = _one_of_each(list(value), _VALUES.get(name))
        elif name.endswith(("_token_id", "_token_index")) and name not in values and isinstance(value, int):
            values[name] = VOCABULARY - 1 - sorted(each for each in names if "_token_i" in each).index(name)
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter_noise")):
            values[name] = 0.0
    return values | {name: value for name, value in exceptions.items() if name not in kind.sub_configs}


def _one_of_each(per_layer: list[Any], size: int | None) -> list[Any]:
    """Shortens a list with an entry for each layer, and keeps every kind of layer that fits."""
    if size is not None:
        return [size] * LAYERS
    kinds = [each for at, each in enumerate(per_layer) if each not in per_layer[:at]]
    return (kinds * LAYERS)[:LAYERS]
