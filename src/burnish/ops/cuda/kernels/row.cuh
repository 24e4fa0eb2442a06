#pragma once

#include <type_traits>

#include "burnish/ops/cuda/kernels.h"
#include "burnish/ops/cuda/kernels/intrinsics.cuh"

namespace burnish::ops::cuda {

template <typename T>
inline constexpr bool is_float = std::is_same_v<std::remove_const_t<T>, float>;

template <typename T>
inline constexpr bool is_half = std::is_same_v<std::remove_const_t<T>, Half>;

/// The low or the high element of a pair of 16-bit values.
template <typename T>
__device__ __forceinline__ float element_of(uint32_t pair, int index) {
  if constexpr (is_half<T>) {
    return half_to_float(static_cast<uint16_t>(pair >> (16 * index)));
  } else {
    return __uint_as_float(index == 0 ? pair << 16 : pair & 0xffff0000U);
  }
}

template <typename T>
__device__ __forceinline__ uint32_t pair_of(float low, float high) {
  return is_half<T> ? round_half_pair(low, high) : round_pair(low, high);
}

/// Adjacent elements in registers. They become floats only when read, so that several loads can be in flight.
template <typename T, int size>
struct alignas(size * sizeof(T) < 16 ? size * sizeof(T) : 16) Pack {
  uint32_t words[size * sizeof(T) / 4];

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (is_float<T>) {
      return __uint_as_float(words[index]);
    } else {
      return element_of<T>(words[index / 2], index % 2);
    }
  }
};

/// Rounds value(0), value(1) and so on to `T`.
template <typename T, int count = pack_size, typename Value>
__device__ __forceinline__ Pack<T, count> pack_of(Value value) {
  Pack<T, count> pack;
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(pack) / 4); ++i) {
    pack.words[i] = is_float<T> ? __float_as_uint(value(i)) : pair_of<T>(value(2 * i), value(2 * i + 1));
  }
  return pack;
}

/// An array that is accessed one pack at a time. An aligned, complete pack uses one vector instruction, and
/// any other is accessed by element. Out-of-bounds loads return zero, and out-of-bounds stores do nothing.
template <typename T>
struct Row {
  T* data;
  int64_t size;

  template <int count = pack_size>
  __device__ __forceinline__ Pack<std::remove_const_t<T>, count> load(int64_t column) const {
    using Loaded = Pack<std::remove_const_t<T>, count>;
    Loaded pack = {};
    if (column >= size) return pack;
    if (is_vector<Loaded>(column)) return *reinterpret_cast<const Loaded*>(data + column);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (column + i >= size) continue;
      if constexpr (is_float<T>) {
        pack.words[i] = __float_as_uint(data[column + i]);
      } else {
        pack.words[i / 2] |= static_cast<uint32_t>(data[column + i].bits) << (i % 2 * 16);
      }
    }
    return pack;
  }

  /// Stores value(0), value(1) and so on from `column`.
  template <typename Value>
  __device__ __forceinline__ void store(int64_t column, Value value) const {
    using Stored = Pack<T, pack_size>;
    if (column >= size) return;
    const Stored pack = pack_of<T>(value);
    if (is_vector<Stored>(column)) {
      *reinterpret_cast<Stored*>(data + column) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      if (column + i >= size) continue;
      if constexpr (is_float<T>) {
        data[column + i] = pack[i];
      } else {
        data[column + i].bits = static_cast<uint16_t>(pack.words[i / 2] >> (i % 2 * 16));
      }
    }
  }

  template <typename Vector>
  __device__ __forceinline__ bool is_vector(int64_t column) const {
    return column + static_cast<int64_t>(sizeof(Vector) / sizeof(T)) <= size &&
           reinterpret_cast<uintptr_t>(data + column) % alignof(Vector) == 0;
  }
};

/// Returns a row of a matrix [any, width]. A null matrix gives an empty row.
template <typename T>
__device__ __forceinline__ Row<T> row_of(T* matrix, int64_t row, int64_t width) {
  return matrix == nullptr ? Row<T>{nullptr, 0} : Row<T>{matrix + row * width, width};
}

/// Where this thread's pack starts in a tile.
__device__ __forceinline__ int64_t column_in_tile(int64_t tile) {
  return tile * tile_size + int64_t{threadIdx.x} * pack_size;
}

/// Splits a row among the block's threads, and calls `visit` with the start of each of this thread's packs.
template <typename Visit>
__device__ __forceinline__ void for_each_pack(int64_t width, Visit visit) {
#pragma unroll 1
  for (int64_t column = column_in_tile(0); column < width; column += tile_size) visit(column);
}

}  // namespace burnish::ops::cuda
