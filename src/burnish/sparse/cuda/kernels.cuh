#pragma once

#include "burnish/sparse/cuda/kernels.h"

namespace burnish::sparse::cuda {

__device__ __forceinline__ int64_t thread_number() {
  return static_cast<int64_t>(blockIdx.x) * block_threads + threadIdx.x;
}

/// The team of rule.h.
struct Warp {
  static constexpr int size = warp_threads;
  int first;

  __device__ __forceinline__ float sum(float value) const {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value += __uint_as_float(__shfl_xor_sync(0xffffffff, __float_as_uint(value), distance));
    }
    return value;
  }

  template <typename Term>
  __device__ __forceinline__ float sum_over(int count, Term term) const {
    float own = 0;
    for (int i = first; i < count; i += size) own += term(i);
    return sum(own);
  }

  __device__ __forceinline__ void wait() const { __syncwarp(); }
};

__device__ __forceinline__ Warp own_warp() {
  return {static_cast<int>(threadIdx.x % warp_threads)};
}

__device__ __forceinline__ void run(const Claim& in) {
  const int64_t position = thread_number();
  if (position >= in.count) return;
  const auto own = static_cast<int32_t>(position);
  const int64_t key = in.keys[own];
  for (uint64_t at = derive_key(derive_key(0, in.slots[own]), key) & in.mask;; at = (at + 1) & in.mask) {
    // An entry only ever passes among the positions of one key, so a stale read does no harm. It spares the
    // many threads of a hot key their atomics.
    int32_t holder = *static_cast<volatile int32_t*>(in.entries + at);
    if (holder < 0) holder = atomicCAS(in.entries + at, -1, own);
    if (holder >= 0 && (in.keys[holder] != key || in.slots[holder] != in.slots[own])) continue;
    if (holder > own) atomicMin(in.entries + at, own);
    in.claimed[own] = static_cast<int64_t>(at);
    return;
  }
}

__device__ __forceinline__ int64_t start_of(const BagShape& bags, int64_t bag) {
  return bags.offsets != nullptr ? bags.offsets[bag] : bag;
}

__device__ __forceinline__ float weight_in(const BagShape& bags, int64_t bag) {
  return bags.takes_mean ? 1 / static_cast<float>(start_of(bags, bag + 1) - start_of(bags, bag)) : 1;
}

__device__ __forceinline__ void run(const Pool& in) {
  const BagShape& bags = in.bags;
  const int64_t column = thread_number() % bags.values;
  const int64_t slot = thread_number() / bags.values % bags.slots;
  const int64_t example = thread_number() / bags.values / bags.slots;
  if (example >= bags.examples) return;
  const int64_t bag = slot * bags.examples + example;
  float sum = 0;
  for (int64_t key = start_of(bags, bag); key < start_of(bags, bag + 1); ++key) {
    sum += weight_in(bags, bag) * in.source[in.places[in.index[key]] * in.source_stride + column];
  }
  in.output[example * bags.output_stride + bags.columns[slot] + column] = sum;
}

/// One column of the sum of a piece, which begins at `first`, of a key whose occurrences stop at `end`.
__device__ __forceinline__ float sum_piece(const Occurrences& in, int64_t first, int64_t end,
                                           int64_t column) {
  const BagShape& bags = in.bags;
  end = end < first + piece_keys ? end : first + piece_keys;
  if (column == bags.values + shows) return static_cast<float>(end - first);
  const int64_t slot = in.bag[first] / bags.examples;
  float sum = 0;
  for (int64_t at = first; at < end; ++at) {
    const int64_t example = in.bag[at] - slot * bags.examples;
    if (column < bags.values) {
      const float term = in.gradient[example * bags.output_stride + bags.columns[slot] + column];
      sum += weight_in(bags, in.bag[at]) * in.scale * term;
    } else if (in.clicks != nullptr) {
      sum += in.clicks[example];
    }
  }
  return sum;
}

__device__ __forceinline__ void run(const SumPieces& arguments) {
  const Occurrences& in = arguments.occurrences;
  const int64_t window = thread_number() / warp_threads;
  if (window * piece_keys >= in.count) return;
  // Pieces are counted from their key's start, so that no sum depends on the other keys.
  const int32_t key = in.index[window * piece_keys];
  const int64_t first = window * piece_keys + in.starts[key] % piece_keys;
  if (first == in.starts[key] || first >= in.starts[key + 1]) return;
  const int64_t size = in.bags.values + counts;
  for (int64_t column = own_warp().first; column < size; column += warp_threads) {
    in.pieces[window * size + column] = sum_piece(in, first, in.starts[key + 1], column);
  }
}

__device__ __forceinline__ void run(const Update& in) {
  const int64_t key = thread_number() / warp_threads;
  if (key >= in.distinct) return;
  float* row = in.rows + static_cast<int64_t>(in.places[key]) * in.layout.size;
  update_row(own_warp(), in.rule, in.layout, in.layout.width(), row,
             in.sums + key * (in.layout.values() + counts));
}

__device__ __forceinline__ void run(const Merge& arguments) {
  const Occurrences& in = arguments.occurrences;
  const int64_t key = thread_number() / warp_threads;
  if (key >= arguments.update.distinct) return;
  const int64_t size = in.bags.values + counts;
  const int64_t end = in.starts[key + 1];
  for (int64_t column = own_warp().first; column < size; column += warp_threads) {
    float sum = sum_piece(in, in.starts[key], end, column);
    for (int64_t first = in.starts[key] + piece_keys; first < end; first += piece_keys) {
      sum += in.pieces[first / piece_keys * size + column];
    }
    arguments.update.sums[key * size + column] = sum;
  }
  if (arguments.update.rows == nullptr) return;
  own_warp().wait();
  run(arguments.update);
}

}  // namespace burnish::sparse::cuda
