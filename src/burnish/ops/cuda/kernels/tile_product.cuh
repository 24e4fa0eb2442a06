#pragma once

#include "burnish/ops/cuda/kernels/row.cuh"

namespace burnish::ops::cuda {

/// A lane's four values along the inner dimension of a product, as 16-bit terms.
/// Three bfloat16 terms represent a float32 exactly, so float32 can also run on the tensor cores.
template <typename T>
struct Operand {
  static constexpr int terms = is_float<T> ? 3 : 1;
  uint32_t pairs[terms][2];

  /// Builds an operand from value(0) to value(3), which must be exactly representable in `T`.
  template <typename Value>
  __device__ __forceinline__ static Operand of(Value value) {
    constexpr uint32_t high_half = 0xffff0000U;
    Operand operand;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      float low = value(2 * pair);
      float high = value(2 * pair + 1);
#pragma unroll
      for (int term = 0; term < terms; ++term) {
        operand.pairs[term][pair] = is_half<T>
                                        ? round_half_pair(low, high)
                                        : __float_as_uint(low) >> 16 | (__float_as_uint(high) & high_half);
        low -= __uint_as_float(__float_as_uint(low) & high_half);
        high -= __uint_as_float(__float_as_uint(high) & high_half);
      }
    }
    return operand;
  }
};

/// Rounds to the nearest value of type `T`.
template <typename T>
__device__ __forceinline__ float rounded(float value) {
  return is_float<T> ? value : element_of<T>(pair_of<T>(0.0F, value), 1);
}

/// A warp-level product: sum [16, 8] += left [16, 16] · right [16, 8].
///
/// Lane 4 * line + quarter supplies a quarter of the inner dimension (any four indices, the same in each
/// operand) for the rows `line` and `line + 8` of left, and for the column `line` of right. It receives the
/// columns 2 * quarter and 2 * quarter + 1 of those rows: sum[0] and sum[1] for the upper row, and sum[2] and
/// sum[3] for the lower.
template <typename T>
__device__ __forceinline__ void multiply_tiles(float (&sum)[4], const Operand<T>& upper,
                                               const Operand<T>& lower, const Operand<T>& right) {
  // The smallest products are added first. Higher-order products are below float32's precision, and are
  // omitted.
#pragma unroll
  for (int order = Operand<T>::terms - 1; order >= 0; --order) {
#pragma unroll
    for (int term = 0; term <= order; ++term) {
      const uint32_t left[4] = {upper.pairs[term][0], lower.pairs[term][0], upper.pairs[term][1],
                                lower.pairs[term][1]};
      if constexpr (is_half<T>) {
        multiply_half_fragments(sum, left, right.pairs[order - term]);
      } else {
        multiply_fragments(sum, left, right.pairs[order - term]);
      }
    }
  }
}

}  // namespace burnish::ops::cuda
