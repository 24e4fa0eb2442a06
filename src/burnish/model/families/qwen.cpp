#include "burnish/model/families.h"

namespace burnish {

ModelConfig with_sliding_windows(ModelConfig config, const Json& json) {
  const int64_t window = key_or(json, "use_sliding_window", false) ? read_sliding_window(json) : 0;
  const auto types = key_or<std::vector<std::string>>(json, "layer_types", {});
  require(types.empty() || types.size() == config.layers.size(),
          "The model's config has {} layer_types for {} layers.", types.size(), config.layers.size());
  for (const std::string& type : types) {
    require_one_of("One of the model's layer_types", type, {"full_attention", "sliding_attention"});
    require(type == "full_attention" || window > 0,
            "The model's layer_types has sliding_attention, which needs use_sliding_window and a "
            "sliding_window.");
  }
  const auto first_sliding = key_or<int64_t>(json, "max_window_layers", 28);
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    const bool slides = types.empty() ? layer >= first_sliding : types[layer] == "sliding_attention";
    std::get<AttentionSpec>(config.layers[layer].mixer).sliding_window = slides ? window : 0;
  }
  return config;
}

ModelConfig qwen2_config(const Json& json) {
  return with_sliding_windows(llama_like_config(json, {.qkv_bias = true}), json);
}

ModelConfig qwen3_config(const Json& json) {
  const bool bias = key_or(json, "attention_bias", false);
  ModelConfig config =
      llama_like_config(json, {.qkv_bias = bias, .attention_output_bias = bias, .default_head_dim = 128});
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    auto& attention = std::get<AttentionSpec>(config.layers[layer].mixer);
    attention.query_norm = {fmt::format("model.layers.{}.self_attn.q_norm", layer), attention.norm.epsilon};
    attention.key_norm = {fmt::format("model.layers.{}.self_attn.k_norm", layer), attention.norm.epsilon};
  }
  return with_sliding_windows(std::move(config), json);
}

}  // namespace burnish
