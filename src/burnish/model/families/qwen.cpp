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

}  // namespace

ModelConfig qwen2_config(const Json& json) {
  return with_sliding_windows(llama_like_config(json, {.qkv_bias = true}), json);
}

ModelConfig qwen3_config(const Json& json) {
  const bool bias = key_or(json, "attention_bias", false);
  const LlamaVariant variant{
      .qkv_bias = bias, .attention_output_bias = bias, .default_head_dim = 128, .has_qk_norm = true};
  return with_sliding_windows(llama_like_config(json, variant), json);
}

}  // namespace burnish
