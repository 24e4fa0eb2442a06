#pragma once

// What the CPU and CUDA kernels of AdamW share. It must not use ATen.

#include "burnish/core/random.h"

namespace burnish::ops {

/// How many elements of an 8-bit moment share a scale.
inline constexpr int moment_block = 256;

struct AdamFactors {
  float gradient_scale;
  float decay;  ///< 1 - learning rate * weight decay
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float step_size;  ///< The learning rate divided by the first moment's bias correction.
  float inverse_sqrt_correction;
  float epsilon;
  RandomKey rounding_key;
  int64_t first_element;
};

/// Rounds the bits of a float32 to one of the two bfloat16 values around it, so that the expected result is
/// exact.
template <typename Bits>
BURNISH_ANYWHERE Bits rounded_at_random(Bits value, RandomKey key, Bits counter) {
  return (value + (random_bits(key, counter) >> 16)) & 0xffff0000U;
}

}  // namespace burnish::ops
