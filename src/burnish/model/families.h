#pragma once

#include "burnish/model/config.h"

namespace burnish {

// Each family is one file in families/, which turns its transformers config into specs. config.cpp lists them
// by `model_type`. From Python the config has every key, with the defaults that transformers gives the
// family.

ModelConfig gpt2_config(const Json& json);
ModelConfig llama_config(const Json& json);
ModelConfig mistral_config(const Json& json);
ModelConfig qwen2_config(const Json& json);
ModelConfig qwen3_config(const Json& json);

/// How a family's layers differ from Llama's.
struct LlamaVariant {
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  std::optional<int64_t> default_head_dim;  ///< Unset: the hidden size over the number of heads.
};

/// A model with Llama's modules and config keys. A family adjusts the resulting specs.
ModelConfig llama_like_config(const Json& json, const LlamaVariant& variant);

/// Reads a size, which must be positive and small enough that products of sizes cannot overflow.
int64_t read_size(const Json& json, const char* name, int64_t fallback = 0);

/// Refuses a flag that does not have the value which is implemented.
void require_flag(const Json& json, const char* name, bool implemented);

/// Refuses the keys with which transformers would give a sliding window to a family that has none.
void require_full_attention(const Json& json, int64_t max_positions);

/// Refuses heads that the attention kernels cannot compute.
void require_supported(const ops::AttentionShape& heads);

/// Gives layers their sliding windows from `use_sliding_window` and `layer_types`, as Qwen does.
ModelConfig with_sliding_windows(ModelConfig config, const Json& json);

/// Reads `sliding_window`, with transformers' default. Null means none, and gives 0.
int64_t read_sliding_window(const Json& json);

}  // namespace burnish
