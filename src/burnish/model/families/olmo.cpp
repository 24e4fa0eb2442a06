#include "burnish/model/families.h"

namespace burnish {
namespace {

/// OLMo normalises the outputs of attention and of the MLP, and not their inputs.
ModelConfig olmo_config(const Json& json, bool has_rope_per_layer_type) {
  const bool bias = key_or(json, "attention_bias", false);
  ModelConfig config = llama_like_config(json, {.qkv_bias = bias,
                                                .attention_output_bias = bias,
                                                .default_epsilon = 1e-5F,
                                                .has_qk_norm = true,
                                                .has_rope_per_layer_type = has_rope_per_layer_type});
  for_each_layer(config, [&](auto name, AttentionSpec& attention, MlpSpec& mlp) {
    attention.norm.reset();
    attention.norms_span_heads = true;
    attention.branch.norm = norm_like(config.final_norm, name("post_attention_layernorm"));
    mlp.norm.reset();
    mlp.branch.norm = norm_like(config.final_norm, name("post_feedforward_layernorm"));
  });
  return config;
}

}  // namespace

ModelConfig olmo2_config(const Json& json) {
  require_full_attention(json, key_or<int64_t>(json, "max_position_embeddings", 0));
  return olmo_config(json, /*has_rope_per_layer_type=*/false);
}

ModelConfig olmo3_config(const Json& json) {
  ModelConfig config = olmo_config(json, /*has_rope_per_layer_type=*/true);
  set_sliding_windows(config, read_sliding_layers(json, [](int64_t layer) { return (layer + 1) % 4 != 0; }),
                      read_sliding_window(json));
  for_each_layer(config, [](auto /*name*/, AttentionSpec& attention, MlpSpec& /*mlp*/) {
    attention.rope = attention.sliding_window > 0 ? 1 : 0;
  });
  return config;
}

}  // namespace burnish
