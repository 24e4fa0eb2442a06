#pragma once

// The functions of core/random.h, for int64 tensors on any device. ATen has no unsigned arithmetic, so a
// right shift must mask out the sign extension.

#include "burnish/core/tensor.h"

namespace burnish::ops::plain {

/// Returns bits ^ (bits >> places), using a logical shift.
inline Tensor xor_shift(const Tensor& bits, int places) {
  return bits ^ (at::bitwise_right_shift(bits, places) & static_cast<int64_t>(UINT64_MAX >> places));
}

inline Tensor multiply_bits(const Tensor& bits, uint64_t factor) {
  return bits * static_cast<int64_t>(factor);
}

inline Tensor low_half(const Tensor& bits) {
  return bits & int64_t{UINT32_MAX};
}

inline Tensor derive_keys(const Tensor& keys, const Tensor& indices) {
  const Tensor bits = keys + multiply_bits(indices + 1, 0x9e3779b97f4a7c15ULL);
  return xor_shift(multiply_bits(xor_shift(multiply_bits(xor_shift(bits, 30), 0xbf58476d1ce4e5b9ULL), 27),
                                 0x94d049bb133111ebULL),
                   31);
}

inline Tensor scramble_low_half(const Tensor& bits) {
  const Tensor once = low_half(multiply_bits(xor_shift(low_half(bits), 16), 0x85ebca6bU));
  return xor_shift(low_half(multiply_bits(xor_shift(once, 13), 0xc2b2ae35U)), 16);
}

/// The two tensors broadcast.
inline Tensor random_bits(const Tensor& keys, const Tensor& counters) {
  return scramble_low_half(scramble_low_half(counters ^ keys) + at::bitwise_right_shift(keys, 32));
}

/// Returns [rows, count]: the first `count` 32-bit random numbers for each of `keys` [rows].
inline Tensor random_rows(const Tensor& keys, int64_t count) {
  return random_bits(keys.unsqueeze(1), at::arange(count, keys.options()));
}

}  // namespace burnish::ops::plain
