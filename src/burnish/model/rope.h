#pragma once

#include "burnish/model/batch.h"
#include "burnish/model/config.h"

namespace burnish {

/// Reads the one RoPE of a transformers config. `may_be_partial` says whether the family honours
/// `partial_rotary_factor`.
RopeSpec read_rope(const Json& config, int64_t head_dim, bool may_be_partial);

/// Reads one of the two RoPEs of a family whose sliding and full attention layers have their own.
RopeSpec read_layer_rope(const Json& config, int64_t head_dim, bool is_sliding);

/// A RoPE's frequencies on a device.
class RotaryEmbedding {
 public:
  RotaryEmbedding(const RopeSpec& spec, at::Device device);

  /// `is_long` [tokens] bool marks the tokens of sequences that are past LongRoPE's threshold. If it is
  /// absent, each token is the last of its sequence, as in a decode step.
  Rotation rotation(const Tensor& positions, const Tensor& is_long) const;

 private:
  RopeSpec spec_;
  Tensor frequencies_;
  Tensor long_frequencies_;
};

}  // namespace burnish
