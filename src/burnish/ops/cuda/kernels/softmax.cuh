#pragma once

// An online softmax, computed by one block in one pass over a row of logits.

#include "burnish/ops/cuda/kernels/reduce.cuh"
#include "burnish/ops/cuda/kernels/row.cuh"

namespace burnish::ops::cuda {

inline constexpr int logits_per_thread = 8;

/// The logits of adjacent tokens. Past the vocabulary they are minus infinity.
struct Logits {
  int first_token;
  float values[logits_per_thread];
};

/// Splits a row among the block's threads. All threads call `visit` equally often, so it may use warp
/// shuffles.
template <int threads, typename Visit>
__device__ __forceinline__ void for_each_chunk(Row<const float> row, Visit visit) {
  const int size = static_cast<int>(row.size);
  for (int start = 0; start < size; start += threads * logits_per_thread) {
    Logits logits;
    logits.first_token = start + static_cast<int>(threadIdx.x) * logits_per_thread;
    const auto pack = row.load<logits_per_thread>(logits.first_token);
#pragma unroll
    for (int i = 0; i < logits_per_thread; ++i)
      logits.values[i] = logits.first_token + i < size ? pack[i] : -INFINITY;
    visit(logits);
  }
}

/// Clamps an exponent x to a finite value, so that x * exp(x) is 0 when exp(x) underflows. NaN is preserved.
__device__ __forceinline__ float finite_exponent(float exponent) {
  return exponent < -1e4F ? -1e4F : exponent;
}

/// Running sums over the exponents d = (logit - largest) * scale.
struct SoftmaxSums {
  float largest;
  float total;     ///< The sum of exp(d).
  float weighted;  ///< The sum of d * exp(d).

  __device__ __forceinline__ static SoftmaxSums none() { return {-FLT_MAX, 0, 0}; }

  __device__ __forceinline__ void raise_to(float logit, float scale) {
    const float raised = fmaxf(largest, logit);
    const float shift = finite_exponent((largest - raised) * scale);
    const float factor = __expf(shift);
    *this = {raised, total * factor, (weighted + shift * total) * factor};
  }

  __device__ __forceinline__ void add(const Logits& logits, float scale) {
    float top = largest;
#pragma unroll
    for (const float logit : logits.values) top = fmaxf(top, logit);
    raise_to(top, scale);
#pragma unroll
    for (const float logit : logits.values) {
      const float exponent = finite_exponent((logit - largest) * scale);
      const float weight = __expf(exponent);
      total += weight;
      weighted += weight * exponent;
    }
  }

  template <int threads>
  __device__ __forceinline__ SoftmaxSums over_block(float scale) const {
    SoftmaxSums sums = *this;
    sums.raise_to(block_reduce<threads>(largest, Max()), scale);
    return block_reduce<threads>(sums, [](SoftmaxSums left, SoftmaxSums right) {
      return SoftmaxSums{left.largest, left.total + right.total, left.weighted + right.weighted};
    });
  }

  __device__ __forceinline__ float log_prob(float logit, float scale) const {
    return (logit - largest) * scale - logf(total);
  }
};

}  // namespace burnish::ops::cuda
