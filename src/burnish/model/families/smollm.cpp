#include "burnish/model/families.h"

namespace burnish {

ModelConfig smollm3_config(const Json& json) {
  const bool bias = key_or(json, "attention_bias", false);
  ModelConfig config = llama_like_config(json, {.qkv_bias = bias,
                                                .attention_output_bias = bias,
                                                .mlp_bias = key_or(json, "mlp_bias", false),
                                                .default_tied = true});
  // Despite its name, no_rope_layers is 1 for the layers that have RoPE.
  const auto has_rope = key_or<std::vector<int64_t>>(json, "no_rope_layers", {});
  require(has_rope.size() >= config.layers.size(), "The model's config has {} no_rope_layers for {} layers.",
          has_rope.size(), config.layers.size());
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    if (has_rope[layer] == 0) std::get<AttentionSpec>(config.layers[layer].mixer).rope.reset();
  }
  const int64_t window =
      key_or(json, "use_sliding_window", false) ? key_or<int64_t>(json, "sliding_window", 0) : 0;
  set_sliding_windows(
      config, read_sliding_layers(json, [&](int64_t layer) { return window > 0 && has_rope[layer] == 0; }),
      window);
  return config;
}

}  // namespace burnish
