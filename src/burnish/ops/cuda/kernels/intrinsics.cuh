#pragma once

// These functions and CUDA's built-ins are the only GPU features that the kernels use. The tests emulate both
// on the host.

#include <cfloat>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__

namespace burnish::ops::cuda {

/// Returns the block's uninitialised `T` in shared memory. There is one for each type.
template <typename T>
__device__ __forceinline__ T& shared() {
  __shared__ T value;
  return value;
}

/// Rounds two floats to the nearest bfloat16 values, and packs the first into the low half.
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// A warp-level MMA: sum [16, 8] += left [16, 16] · right [16, 8]. The operands are pairs of bfloat16 in
/// PTX's fragment layout.
__device__ __forceinline__ void multiply_fragments(float (&sum)[4], const uint32_t (&left)[4],
                                                   const uint32_t (&right)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

}  // namespace burnish::ops::cuda

#endif
