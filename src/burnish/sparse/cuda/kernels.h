#pragma once

// The arguments of each kernel. This file includes neither ATen nor CUDA, and the kernel bodies are in
// kernels.cuh.

#include <variant>

#include "burnish/sparse/optimizer.h"

namespace burnish::sparse::cuda {

inline constexpr int block_threads = 256;
inline constexpr int warp_threads = 32;
/// The gradients of a key that occurs more often than this are summed in chunks of this length, by one warp
/// per chunk.
inline constexpr int chunk_keys = 64;

/// One thread per key. It inserts the key into a hash table, whose entry ends up holding the key's first
/// position.
struct InsertKeys {
  const int64_t* keys;
  const int32_t* slots;  ///< Each key's slot.
  int32_t* entries;      ///< [mask + 1], initialised to -1.
  int64_t* key_entries;  ///< Each key's entry.
  int64_t count;
  uint64_t mask;
};

/// The fields mean the same as those of `Bags`.
struct BagShape {
  const int32_t* columns;
  const int32_t* offsets;  ///< Optional.
  int64_t slots;
  int64_t examples;
  int64_t values;
  int64_t output_stride;
  bool mean_pooling;
};

/// One thread per float of the output.
struct Pool {
  BagShape bags;
  const int32_t* index;
  const int32_t* row_indices;
  const float* source;
  int64_t source_stride;
  float* output;
};

/// A batch's keys after a stable sort, so that each key's occurrences are adjacent and in their original
/// order.
struct Occurrences {
  BagShape bags;
  const int32_t* index;   ///< [count]
  const int32_t* bag;     ///< [count]
  const int32_t* starts;  ///< [unique + 1]
  const float* gradient;
  const float* clicks;  ///< Optional.
  float scale;
  int64_t count;
  /// [count / chunk_keys + 1, values + num_counts]: the sums of all chunks except each key's first.
  float* chunk_sums;
};

/// One warp per `chunk_keys` occurrences. At most one such chunk begins among them.
struct SumChunks {
  Occurrences occurrences;
};

/// One warp per unique key.
struct Update {
  OptimizerArgs args;
  Layout layout;
  float* rows;
  const int32_t* row_indices;
  float* sums;
  int64_t unique;
};

/// One warp per unique key. It computes the sums, and then updates the rows unless they are null.
struct MergeGradients {
  Occurrences occurrences;
  Update update;
};

using Kernel = std::variant<InsertKeys, Pool, SumChunks, MergeGradients, Update>;

}  // namespace burnish::sparse::cuda
