#pragma once

// The CUDA built-ins that the kernels use, defined for the host. Include it before the kernels' headers.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "cuda/host/block.h"

#define __device__
#define __forceinline__ inline
#define __noinline__
#define threadIdx (Index{on_host::thread_index(), 0, 0})
// glibc declares these names.
#define __expf expf
#define __logf logf

namespace burnish::ops::cuda {

struct Index {
  unsigned x, y, z;
};

inline Index blockIdx;
inline Index gridDim;

using std::max;
using std::min;

inline float __uint_as_float(uint32_t bits) {
  return std::bit_cast<float>(bits);
}

inline uint32_t __float_as_uint(float value) {
  return std::bit_cast<uint32_t>(value);
}

inline float __fdividef(float dividend, float divisor) {
  return dividend / divisor;
}

inline float rsqrtf(float value) {
  return 1 / std::sqrt(value);
}

inline void atomicAdd(uint32_t* count, uint32_t addend) {
  *count += addend;
}

inline void __syncthreads(int line = __builtin_LINE()) {
  on_host::wait_for_block(line);
}

inline uint32_t __shfl_xor_sync(uint32_t /*lanes*/, uint32_t word, int distance,
                                int line = __builtin_LINE()) {
  return on_host::exchange_in_warp(line, {word})[threadIdx.x % 32 ^ distance][0];
}

inline uint32_t __shfl_sync(uint32_t /*lanes*/, uint32_t word, int source, int line = __builtin_LINE()) {
  return on_host::exchange_in_warp(line, {word})[source][0];
}

inline int warp_max(int value, int line = __builtin_LINE()) {
  for (const on_host::Offer& offer : on_host::exchange_in_warp(line, {static_cast<uint32_t>(value)})) {
    value = max(value, static_cast<int>(offer[0]));
  }
  return value;
}

/// Shared memory is filled with NaN at the start of each block.
template <typename T>
T& shared() {
  static_assert(sizeof(T) <= size_t{48} << 10, "A block has 48 KiB of static shared memory.");
  static T value;
  static uint64_t owner = 0;
  if (owner != on_host::block_serial()) std::memset(&value, 0xff, sizeof(T));
  owner = on_host::block_serial();
  return value;
}

inline uint32_t round_pair(float low, float high) {
  return c10::BFloat16(low).x | static_cast<uint32_t>(c10::BFloat16(high).x) << 16;
}

inline uint32_t round_half_pair(float low, float high) {
  return c10::Half(low).x | static_cast<uint32_t>(c10::Half(high).x) << 16;
}

inline float half_to_float(uint16_t bits) {
  return c10::Half(bits, c10::Half::from_bits());
}

/// PTX's mma.m16n8k16. For k in [0, 16), lane 4 * line + k % 8 / 2 holds, in half k % 2 of a word, row `line`
/// of left in word k / 8 * 2, row `line + 8` in the next word, and column `line` of right in word k / 8.
template <typename Narrow = c10::BFloat16>
void multiply_fragments(float (&sum)[4], const uint32_t (&left)[4], const uint32_t (&right)[2]) {
  const auto& lanes = on_host::exchange_in_warp(0, {left[0], left[1], left[2], left[3], right[0], right[1]});
  const auto element = [&](unsigned line, unsigned word, unsigned k) {
    return static_cast<float>(Narrow(lanes[4 * line + k % 8 / 2][word] >> (k % 2 * 16), Narrow::from_bits()));
  };
  const unsigned lane = threadIdx.x % 32;
  for (unsigned i = 0; i < 4; ++i) {
    for (unsigned k = 0; k < 16; ++k) {
      sum[i] += element(lane / 4, k / 8 * 2 + i / 2, k) * element(lane % 4 * 2 + i % 2, 4 + k / 8, k);
    }
  }
}

inline void multiply_half_fragments(float (&sum)[4], const uint32_t (&left)[4], const uint32_t (&right)[2]) {
  multiply_fragments<c10::Half>(sum, left, right);
}

}  // namespace burnish::ops::cuda
