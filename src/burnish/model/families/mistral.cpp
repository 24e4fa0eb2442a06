#include "burnish/model/families.h"

namespace burnish {

ModelConfig mistral_config(const Json& json) {
  ModelConfig config = llama_like_config(json, {});
  set_shared_window(config, json, read_sliding_window(json));
  return config;
}

ModelConfig mixtral_config(const Json& json) {
  require(key_or(json, "router_jitter_noise", 0.0) == 0,
          "The model's config sets router_jitter_noise, which Burnish does not implement.");
  ModelConfig config = llama_like_config(json, {.default_epsilon = 1e-5F});
  set_shared_window(config, json, key_or<int64_t>(json, "sliding_window", 0));
  for (size_t layer = 0; layer < config.layers.size(); ++layer)
    route_to_experts(config, layer, json, "intermediate_size");
  config.checkpoint.renames = {{"mlp.", "block_sparse_moe."}};
  config.checkpoint.expert_modules = {"w1", "w3", "w2"};
  return config;
}

ModelConfig ministral_config(const Json& json) {
  ModelConfig config = llama_like_config(json, {});
  const int64_t window = read_sliding_window(json);
  set_sliding_windows(config, read_sliding_layers(json, [&](int64_t /*layer*/) { return window > 0; }),
                      window);
  return config;
}

ModelConfig ministral3_config(const Json& json) {
  ModelConfig config = llama_like_config(json, {.default_head_dim = 128, .default_epsilon = 1e-5F});
  set_shared_window(config, json, key_or<int64_t>(json, "sliding_window", 0));
  const Json rope = key_or(json, "rope_parameters", Json::object());
  require(rope.contains("llama_4_scaling_beta") && rope.contains("original_max_position_embeddings"),
          "The model's rope_parameters need a llama_4_scaling_beta and an original_max_position_embeddings.");
  read_key(rope, "llama_4_scaling_beta", config.ropes.front().query_scale_beta);
  return config;
}

}  // namespace burnish
