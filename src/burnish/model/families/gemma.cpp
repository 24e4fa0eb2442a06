#include <cmath>

#include "burnish/model/families.h"

namespace burnish {

ModelConfig gemma3_config(const Json& json) {
  require_flag(json, "use_bidirectional_attention", false);
  const bool bias = key_or(json, "attention_bias", false);
  ModelConfig config = llama_like_config(json, {.qkv_bias = bias,
                                                .attention_output_bias = bias,
                                                .default_head_dim = 256,
                                                .default_tied = true,
                                                .activation_key = "hidden_activation",
                                                .default_activation = "gelu_pytorch_tanh",
                                                .norm_weight_offset = 1,
                                                .has_qk_norm = true,
                                                .has_rope_per_layer_type = true});
  config.embedding_scale = static_cast<float>(std::sqrt(config.hidden));
  config.rounds_embedding_scale = true;
  config.logit_cap = read_positive(json, "final_logit_softcapping", 0);

  const int64_t period = read_size(json, "sliding_window_pattern", 6);
  set_sliding_windows(config,
                      read_sliding_layers(json, [&](int64_t layer) { return (layer + 1) % period != 0; }),
                      read_sliding_window(json));
  const double scale = 1 / std::sqrt(double{read_positive(json, "query_pre_attn_scalar", 256)});
  for_each_layer(config, [&](auto name, AttentionSpec& attention, MlpSpec& mlp) {
    attention.heads.scale = scale;
    attention.rope = attention.sliding_window > 0 ? 1 : 0;
    attention.branch.norm = norm_like(config.final_norm, name("post_attention_layernorm"));
    mlp.norm = norm_like(config.final_norm, name("pre_feedforward_layernorm"));
    mlp.branch.norm = norm_like(config.final_norm, name("post_feedforward_layernorm"));
  });
  return config;
}

}  // namespace burnish
