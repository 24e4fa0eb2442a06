#include <set>

#include "burnish/model/families.h"

namespace burnish {
namespace {

ModelConfig with_sliding_windows(ModelConfig config, const Json& json) {
  const int64_t window = key_or(json, "use_sliding_window", false) ? read_sliding_window(json) : 0;
  const auto first = key_or<int64_t>(json, "max_window_layers", 28);
  set_sliding_windows(
      config, read_sliding_layers(json, [&](int64_t layer) { return window > 0 && layer >= first; }), window);
  return config;
}

ModelConfig with_qk_norm(const Json& json, std::optional<int64_t> default_head_dim) {
  const bool bias = key_or(json, "attention_bias", false);
  return llama_like_config(json, {.qkv_bias = bias,
                                  .attention_output_bias = bias,
                                  .default_head_dim = default_head_dim,
                                  .has_qk_norm = true});
}

}  // namespace

ModelConfig qwen2_config(const Json& json) {
  return with_sliding_windows(llama_like_config(json, {.qkv_bias = true}), json);
}

ModelConfig qwen3_config(const Json& json) {
  return with_sliding_windows(with_qk_norm(json, /*default_head_dim=*/128), json);
}

ModelConfig qwen3_moe_config(const Json& json) {
  ModelConfig config = with_qk_norm(json, /*default_head_dim=*/{});
  set_shared_window(config, json, key_or(json, "use_sliding_window", false) ? read_sliding_window(json) : 0);
  const auto dense = key_or<std::set<size_t>>(json, "mlp_only_layers", {});
  const int64_t period = read_size(json, "decoder_sparse_step", 1);
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    if (dense.contains(layer) || (layer + 1) % period != 0) continue;
    route_to_experts(config, layer, json, "moe_intermediate_size").renormalises =
        key_or(json, "norm_topk_prob", false);
  }
  return config;
}

}  // namespace burnish
