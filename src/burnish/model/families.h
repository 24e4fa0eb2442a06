#pragma once

#include <functional>

#include "burnish/model/config.h"

namespace burnish {

// Each family is one file in families/, which turns its transformers config into specs. config.cpp lists them
// by `model_type`. From Python the config has every key, with the defaults that transformers gives the
// family.

ModelConfig gemma3_config(const Json& json);
ModelConfig gemma3_vision_config(const Json& json);
ModelConfig gpt2_config(const Json& json);
ModelConfig granite_config(const Json& json);
ModelConfig granite_hybrid_config(const Json& json);
ModelConfig llama_config(const Json& json);
ModelConfig ministral_config(const Json& json);
ModelConfig ministral3_config(const Json& json);
ModelConfig mistral_config(const Json& json);
ModelConfig mistral3_config(const Json& json);
ModelConfig mixtral_config(const Json& json);
ModelConfig olmo2_config(const Json& json);
ModelConfig olmo3_config(const Json& json);
ModelConfig phi3_config(const Json& json);
ModelConfig qwen2_config(const Json& json);
ModelConfig qwen3_config(const Json& json);
ModelConfig qwen3_moe_config(const Json& json);
ModelConfig qwen3_5_config(const Json& json);
ModelConfig qwen3_5_moe_config(const Json& json);
ModelConfig qwen3_5_vision_config(const Json& json);
ModelConfig smollm3_config(const Json& json);

/// How a family's layers differ from Llama's.
struct LlamaVariant {
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  std::optional<int64_t> default_head_dim;  ///< Unset: the hidden size over the number of heads.
  float default_epsilon = 1e-6F;
  bool default_tied = false;
  const char* activation_key = "hidden_act";
  const char* default_activation = "silu";
  const char* intermediate_key = "intermediate_size";
  float norm_weight_offset = 0;
  bool has_qk_norm = false;
  bool has_partial_rope = false;  ///< Whether it honours `partial_rotary_factor`.
  /// Whether `rope_parameters` has one entry for full attention, which is RoPE 0, and one for sliding
  /// attention.
  bool has_rope_per_layer_type = false;
};

/// A model with Llama's modules and config keys. A family adjusts the resulting specs.
ModelConfig llama_like_config(const Json& json, const LlamaVariant& variant);

/// Names the modules of one layer of such a model.
struct ModuleName {
  size_t layer;

  std::string operator()(const char* module) const { return fmt::format("layers.{}.{}", layer, module); }
};

/// Replaces a layer's MLP by experts, whose width is the config's `intermediate_key`.
ExpertsSpec& route_to_experts(ModelConfig& config, size_t layer, const Json& json,
                              const char* intermediate_key);

/// Calls `visit(name, attention, mlp)` for each layer of such a model, with its `ModuleName`.
template <typename Visit>
void for_each_layer(ModelConfig& config, Visit visit) {
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    visit(ModuleName{layer}, std::get<AttentionSpec>(config.layers[layer].mixer),
          std::get<MlpSpec>(config.layers[layer].feed_forward));
  }
}

/// A norm like `other`, for another module.
inline NormSpec norm_like(NormSpec other, std::string module) {
  other.module = std::move(module);
  return other;
}

/// Replaces a projection's modules by one that holds all their rows.
inline void fuse_modules(LinearSpec& linear, std::string name) {
  int64_t outputs = 0;
  for (const LinearSpec::Module& module : linear.modules) outputs += module.outputs;
  linear.modules = {{std::move(name), outputs}};
}

/// Reads a size, which must be positive and small enough that products of sizes cannot overflow.
int64_t read_size(const Json& json, const char* name, int64_t fallback = 0);

/// Reads a number that must be positive if the config has it.
float read_positive(const Json& json, const char* name, float fallback);

/// Refuses a flag that does not have the value which is implemented.
void require_flag(const Json& json, const char* name, bool implemented);

/// Refuses the keys with which transformers would give a sliding window to a family that has none.
void require_full_attention(const Json& json, int64_t max_positions);

/// Refuses heads that the attention kernels cannot compute.
void require_supported(const ops::AttentionShape& heads);

/// Which layers have a sliding window, according to `layer_types` if the config has that.
std::vector<bool> read_sliding_layers(const Json& json, const std::function<bool(int64_t layer)>& by_default);

void set_sliding_windows(ModelConfig& config, const std::vector<bool>& slides, int64_t window);

/// Gives all layers the same window, in a family that has no `layer_types`.
void set_shared_window(ModelConfig& config, const Json& json, int64_t window);

/// Reads `sliding_window`, with transformers' default. Null means none, and gives 0.
int64_t read_sliding_window(const Json& json);

}  // namespace burnish
