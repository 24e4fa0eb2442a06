#pragma once

#include <cstring>

#include "burnish/ops/cuda/kernels.h"
#include "burnish/ops/cuda/kernels/intrinsics.cuh"

namespace burnish::ops::cuda {

/// Reduces the values within each group of `lanes` lanes. The whole warp must call it.
template <int lanes = warp_lanes, typename Value, typename Combine>
__device__ __forceinline__ Value warp_reduce(Value value, Combine combine) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(Value) / 4];
    memcpy(words, &value, sizeof(Value));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(whole_warp, word, distance);
    Value other;
    memcpy(&other, words, sizeof(Value));
    value = combine(value, other);
  }
  return value;
}

/// Combines the block's values in a fixed order. All threads must call it, and all get the same bits, so they
/// may branch on the result.
template <int threads, typename Value, typename Combine>
__device__ __forceinline__ Value block_reduce(Value value, Combine combine) {
  constexpr int warps = threads / warp_lanes;
  auto& of_warp = shared<Value[warps]>();
  value = warp_reduce(value, combine);
  if (threadIdx.x % warp_lanes == 0) of_warp[threadIdx.x / warp_lanes] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

struct Plus {
  template <typename Value>
  __device__ __forceinline__ Value operator()(Value left, Value right) const {
    return left + right;
  }
};

struct Max {
  __device__ __forceinline__ float operator()(float left, float right) const { return fmaxf(left, right); }
};

}  // namespace burnish::ops::cuda
