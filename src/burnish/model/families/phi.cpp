#include "burnish/model/families.h"

namespace burnish {

ModelConfig phi3_config(const Json& json) {
  ModelConfig config = llama_like_config(json, {.default_epsilon = 1e-5F, .has_partial_rope = true});
  set_shared_window(config, json, key_or<int64_t>(json, "sliding_window", 0));
  for_each_layer(config, [](auto name, AttentionSpec& attention, MlpSpec& mlp) {
    fuse_modules(attention.qkv, name("self_attn.qkv_proj"));
    fuse_modules(mlp.input, name("mlp.gate_up_proj"));
  });
  return config;
}

}  // namespace burnish
