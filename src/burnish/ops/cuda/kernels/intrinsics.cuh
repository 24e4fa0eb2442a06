#pragma once

// These functions and CUDA's built-ins are the only GPU features that the kernels use. The tests emulate both
// on the host. Turing, such as a T4, has no instructions for bfloat16 and none that reduce a warp.

#include <cfloat>
#include <cmath>
#include <cstdint>

namespace burnish::ops::cuda {

inline constexpr uint32_t whole_warp = 0xffffffffU;

__device__ __forceinline__ uint32_t round_pair_on_turing(float low, float high) {
  const auto rounded = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return (bits & 0x7fffffffU) > 0x7f800000U ? 0x7fffU : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

__device__ __forceinline__ void multiply_fragments_on_turing(float (&sum)[4], const uint32_t (&left)[4],
                                                             const uint32_t (&right)[2]) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
#pragma unroll 1
  for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t rows[2];
      uint32_t columns[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows[i] = __shfl_sync(whole_warp, left[2 * half + i], lane / 4 * 4 + quarter);
        columns[i] = __shfl_sync(whole_warp, right[half], (lane % 4 * 2 + i) * 4 + quarter);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum[i] += __uint_as_float(rows[i / 2] << 16) * __uint_as_float(columns[i % 2] << 16);
        sum[i] += __uint_as_float(rows[i / 2] & 0xffff0000U) * __uint_as_float(columns[i % 2] & 0xffff0000U);
      }
    }
  }
}

__device__ __forceinline__ int warp_max_on_turing(int value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value = max(value, static_cast<int>(__shfl_xor_sync(whole_warp, static_cast<uint32_t>(value), distance)));
  return value;
}

#ifdef __CUDACC__

/// Returns the block's uninitialised `T` in shared memory. There is one for each type.
template <typename T>
__device__ __forceinline__ T& shared() {
  __shared__ T value;
  return value;
}

/// Rounds two floats to the nearest bfloat16 values, and packs the first into the low half.
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
#if __CUDA_ARCH__ < 800
  return round_pair_on_turing(low, high);
#else
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#endif
}

/// The same for float16.
__device__ __forceinline__ uint32_t round_half_pair(float low, float high) {
  uint32_t pair;
  asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// A warp-level MMA: sum [16, 8] += left [16, 16] · right [16, 8]. The operands are pairs of bfloat16 in
/// PTX's fragment layout.
__device__ __forceinline__ void multiply_fragments(float (&sum)[4], const uint32_t (&left)[4],
                                                   const uint32_t (&right)[2]) {
#if __CUDA_ARCH__ < 800
  multiply_fragments_on_turing(sum, left, right);
#else
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
#endif
}

/// The same for float16. Turing takes the two halves of the inner dimension in turn.
__device__ __forceinline__ void multiply_half_fragments(float (&sum)[4], const uint32_t (&left)[4],
                                                        const uint32_t (&right)[2]) {
#if __CUDA_ARCH__ < 800
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(left[2 * half]), "r"(left[2 * half + 1]), "r"(right[half]));
  }
#else
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
#endif
}

__device__ __forceinline__ int warp_max(int value) {
#if __CUDA_ARCH__ < 800
  return warp_max_on_turing(value);
#else
  return __reduce_max_sync(whole_warp, value);
#endif
}

#endif

}  // namespace burnish::ops::cuda
