#pragma once

#include <optional>
#include <vector>

#include "burnish/core/options.h"
#include "burnish/model/family.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/heads.h"

namespace burnish {

/// The shape of a decoder.
struct ModelConfig {
  ModuleNames names;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  ops::Heads heads;
  std::vector<int64_t> windows;    ///< Each layer's sliding window, or 0.
  std::vector<float> frequencies;  ///< RoPE's [heads.width / 2], or none where positions are learned.
  int64_t learned_positions = 0;   ///< How many, which bounds a sequence's length; 0 with RoPE.
  ops::Activation activation = ops::Activation::swiglu;
  float norm_epsilon = 0;
  bool layer_norm = false;  ///< Else RMSNorm.
  bool query_key_norm = false;
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  bool tied = false;
  float initializer_range = 0.02F;
  std::optional<int64_t> pad_token;
  std::optional<int64_t> untrained_token;  ///< Looking it up gives the embedding no gradient.

  /// How many weights a layer's matrices have.
  int64_t layer_weights() const {
    return hidden * (heads.qkv_width() + heads.query_width() + mlp_input_width() + intermediate);
  }

  /// The language head's arithmetic, as a multiple of a layer's.
  double head_cost() const {
    return static_cast<double>(vocabulary * hidden) / static_cast<double>(layer_weights());
  }

  int64_t mlp_input_width() const {
    return activation == ops::Activation::swiglu ? 2 * intermediate : intermediate;
  }
};

/// Reads a transformers `config.json`. What Burnish does not implement is refused by name.
ModelConfig parse_config(const Json& json);

}  // namespace burnish
