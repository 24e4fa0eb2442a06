#include "burnish/model/families.h"
#include "burnish/model/rope.h"

namespace burnish {

namespace {

ops::Activation read_gate(const Json& json, const LlamaVariant& variant) {
  const auto name = key_or<std::string>(json, variant.activation_key, variant.default_activation);
  require_one_of(fmt::format("The model's {}", variant.activation_key), name,
                 {"silu", "swish", "gelu_pytorch_tanh", "gelu_new"});
  return name.starts_with("gelu") ? ops::Activation::geglu : ops::Activation::swiglu;
}

std::vector<RopeSpec> read_ropes(const Json& json, const LlamaVariant& variant, int64_t head_dim) {
  if (!variant.has_rope_per_layer_type) return {read_rope(json, head_dim, variant.has_partial_rope)};
  return {read_layer_rope(json, head_dim, /*is_sliding=*/false),
          read_layer_rope(json, head_dim, /*is_sliding=*/true)};
}

}  // namespace

ModelConfig llama_like_config(const Json& json, const LlamaVariant& variant) {
  const ops::Activation activation = read_gate(json, variant);
  const int64_t hidden = read_size(json, "hidden_size");
  const int64_t intermediate = read_size(json, variant.intermediate_key);
  const int64_t layers = read_size(json, "num_hidden_layers");
  const int64_t num_heads = read_size(json, "num_attention_heads");
  const ops::AttentionShape heads{
      .num_heads = num_heads,
      .num_kv_heads = read_size(json, "num_key_value_heads", num_heads),
      .head_dim = read_size(json, "head_dim", variant.default_head_dim.value_or(hidden / num_heads))};
  require_supported(heads);
  const NormSpec norm{.module = "norm",
                      .epsilon = key_or(json, "rms_norm_eps", variant.default_epsilon),
                      .weight_offset = variant.norm_weight_offset};

  ModelConfig config{.base_model_prefix = "model.",
                     .token_embedding = "embed_tokens",
                     .hidden = hidden,
                     .ropes = read_ropes(json, variant, heads.head_dim),
                     .final_norm = norm,
                     .tied = key_or(json, "tie_word_embeddings", variant.default_tied)};
  read_key(json, "pad_token_id", config.padding_idx);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const ModuleName name{config.layers.size()};
    AttentionSpec attention{
        .norm = norm_like(norm, name("input_layernorm")),
        .qkv = {{{name("self_attn.q_proj"), heads.query_width()},
                 {name("self_attn.k_proj"), heads.key_width()},
                 {name("self_attn.v_proj"), heads.key_width()}},
                hidden,
                variant.qkv_bias},
        .output = {{{name("self_attn.o_proj"), hidden}}, heads.query_width(), variant.attention_output_bias},
        .heads = heads,
        .rope = 0};
    if (variant.has_qk_norm) {
      attention.query_norm = norm_like(norm, name("self_attn.q_norm"));
      attention.key_norm = norm_like(norm, name("self_attn.k_norm"));
    }
    const MlpSpec mlp{.norm = norm_like(norm, name("post_attention_layernorm")),
                      .input = {{{name("mlp.gate_proj"), intermediate}, {name("mlp.up_proj"), intermediate}},
                                hidden,
                                variant.mlp_bias},
                      .output = {{{name("mlp.down_proj"), hidden}}, intermediate, variant.mlp_bias},
                      .activation = activation};
    config.layers.push_back({attention, mlp});
  }
  return config;
}

ExpertsSpec& route_to_experts(ModelConfig& config, size_t layer, const Json& json,
                              const char* intermediate_key) {
  // transformers writes the number under either name.
  const int64_t count =
      read_size(json, json.contains("num_local_experts") ? "num_local_experts" : "num_experts");
  const int64_t per_token = read_size(json, "num_experts_per_tok");
  require(per_token <= count && count <= INT16_MAX, "The model cannot pick {} of {} experts.", per_token,
          count);
  const int64_t intermediate = read_size(json, intermediate_key);
  const MlpSpec mlp = std::get<MlpSpec>(config.layers[layer].feed_forward);
  const ModuleName name{layer};
  config.routing = {count, per_token, key_or(json, "router_aux_loss_coef", 0.001)};
  return config.layers[layer].feed_forward.emplace<ExpertsSpec>(
      ExpertsSpec{.norm = mlp.norm,
                  .router = {{{name("mlp.gate"), count}}, config.hidden},
                  .input = {name("mlp.experts.gate_up_proj"), count, config.hidden, 2 * intermediate},
                  .output = {name("mlp.experts.down_proj"), count, intermediate, config.hidden},
                  .activation = mlp.activation,
                  .per_token = per_token});
}

ModelConfig llama_config(const Json& json) {
  require_full_attention(json, key_or<int64_t>(json, "max_position_embeddings", 0));
  const bool attention_bias = key_or(json, "attention_bias", false);
  return llama_like_config(json, {.qkv_bias = attention_bias,
                                  .attention_output_bias = attention_bias,
                                  .mlp_bias = key_or(json, "mlp_bias", false)});
}

}  // namespace burnish
