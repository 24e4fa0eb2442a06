#pragma once

// core/random.h for int64 tensors on any device. ATen has no unsigned arithmetic, so shifts mask the sign
// away.

#include "burnish/core/tensor.h"

namespace burnish::ops::plain {

/// bits ^ (bits >> places), with the shift of an unsigned number.
inline Tensor fold(const Tensor& bits, int places) {
  return bits ^ (at::bitwise_right_shift(bits, places) & static_cast<int64_t>(UINT64_MAX >> places));
}

inline Tensor times(const Tensor& bits, uint64_t factor) {
  return bits * static_cast<int64_t>(factor);
}

inline Tensor low_half(const Tensor& bits) {
  return bits & int64_t{UINT32_MAX};
}

inline Tensor derive_keys(const Tensor& keys, const Tensor& indices) {
  const Tensor bits = keys + times(indices + 1, 0x9e3779b97f4a7c15ULL);
  return fold(times(fold(times(fold(bits, 30), 0xbf58476d1ce4e5b9ULL), 27), 0x94d049bb133111ebULL), 31);
}

inline Tensor scramble_low_half(const Tensor& bits) {
  const Tensor once = low_half(times(fold(low_half(bits), 16), 0x85ebca6bU));
  return fold(low_half(times(fold(once, 13), 0xc2b2ae35U)), 16);
}

/// [rows, count]: the first `count` draws of 32 bits from the stream of each of keys [rows].
inline Tensor random_rows(const Tensor& keys, int64_t count) {
  const Tensor column = keys.unsqueeze(1);
  const Tensor once = scramble_low_half(at::arange(count, keys.options()) ^ column);
  return scramble_low_half(once + at::bitwise_right_shift(column, 32));
}

}  // namespace burnish::ops::plain
