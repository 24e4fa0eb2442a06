#pragma once

#include "burnish/sparse/cuda/kernels.h"

namespace burnish::sparse::cuda {

__device__ __forceinline__ int64_t thread_number() {
  return static_cast<int64_t>(blockIdx.x) * block_threads + threadIdx.x;
}

/// The `ThreadGroup` that updates a row on a GPU. See optimizer.h.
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

__device__ __forceinline__ void run(const InsertKeys& in) {
  const int64_t position = thread_number();
  if (position >= in.count) return;
  const auto own = static_cast<int32_t>(position);
  const int64_t key = in.keys[own];
  for (uint64_t at = derive_key(derive_key(0, in.slots[own]), key) & in.mask;; at = (at + 1) & in.mask) {
    // An entry only ever holds positions of one key, so a stale read is harmless. Reading first saves the
    // many threads of a hot key from doing atomic operations.
    int32_t holder = *static_cast<volatile int32_t*>(in.entries + at);
    if (holder < 0) holder = atomicCAS(in.entries + at, -1, own);
    if (holder >= 0 && (in.keys[holder] != key || in.slots[holder] != in.slots[own])) continue;
    if (holder > own) atomicMin(in.entries + at, own);
    in.key_entries[own] = static_cast<int64_t>(at);
    return;
  }
}

__device__ __forceinline__ int64_t start_of(const BagShape& bags, int64_t bag) {
  return bags.offsets != nullptr ? bags.offsets[bag] : bag;
}

__device__ __forceinline__ float weight_in(const BagShape& bags, int64_t bag) {
  return bags.mean_pooling ? 1 / static_cast<float>(start_of(bags, bag + 1) - start_of(bags, bag)) : 1;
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
    sum += weight_in(bags, bag) * in.source[in.row_indices[in.index[key]] * in.source_stride + column];
  }
  in.output[example * bags.output_stride + bags.columns[slot] + column] = sum;
}

/// Returns one column of the sum of the chunk that begins at `first`. The key's occurrences stop at `end`.
__device__ __forceinline__ float sum_chunk(const Occurrences& in, int64_t first, int64_t end,
                                           int64_t column) {
  const BagShape& bags = in.bags;
  end = end < first + chunk_keys ? end : first + chunk_keys;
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

__device__ __forceinline__ void run(const SumChunks& arguments) {
  const Occurrences& in = arguments.occurrences;
  const int64_t window = thread_number() / warp_threads;
  if (window * chunk_keys >= in.count) return;
  // Chunks are counted from their key's first occurrence, so that no sum depends on the other keys.
  const int32_t key = in.index[window * chunk_keys];
  const int64_t first = window * chunk_keys + in.starts[key] % chunk_keys;
  if (first == in.starts[key] || first >= in.starts[key + 1]) return;
  const int64_t size = in.bags.values + num_counts;
  for (int64_t column = own_warp().first; column < size; column += warp_threads) {
    in.chunk_sums[window * size + column] = sum_chunk(in, first, in.starts[key + 1], column);
  }
}

__device__ __forceinline__ void run(const Update& in) {
  const int64_t key = thread_number() / warp_threads;
  if (key >= in.unique) return;
  float* row = in.rows + static_cast<int64_t>(in.row_indices[key]) * in.layout.size;
  update_row(own_warp(), in.args, in.layout, in.layout.width(), row,
             in.sums + key * (in.layout.values() + num_counts));
}

__device__ __forceinline__ void run(const MergeGradients& arguments) {
  const Occurrences& in = arguments.occurrences;
  const int64_t key = thread_number() / warp_threads;
  if (key >= arguments.update.unique) return;
  const int64_t size = in.bags.values + num_counts;
  const int64_t end = in.starts[key + 1];
  for (int64_t column = own_warp().first; column < size; column += warp_threads) {
    float sum = sum_chunk(in, in.starts[key], end, column);
    for (int64_t first = in.starts[key] + chunk_keys; first < end; first += chunk_keys) {
      sum += in.chunk_sums[first / chunk_keys * size + column];
    }
    arguments.update.sums[key * size + column] = sum;
  }
  if (arguments.update.rows == nullptr) return;
  own_warp().wait();
  run(arguments.update);
}

}  // namespace burnish::sparse::cuda
