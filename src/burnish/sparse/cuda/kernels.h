#pragma once

// Each kernel's arguments, with no ATen and no CUDA. The bodies are in kernels.cuh.

#include <variant>

#include "burnish/sparse/rule.h"

namespace burnish::sparse::cuda {

inline constexpr int block_threads = 256;
inline constexpr int warp_threads = 32;
/// A key that comes more often than this is summed in pieces of this length, by a warp each.
inline constexpr int piece_keys = 64;

/// A thread a key. It finds the key's entry in a hash table, and leaves there its earliest position.
struct Claim {
  const int64_t* keys;
  const int32_t* slots;  ///< Of each key.
  int32_t* entries;      ///< [mask + 1], all -1 before.
  int64_t* claimed;      ///< Each key's entry.
  int64_t count;
  uint64_t mask;
};

/// As in operators.h.
struct BagShape {
  const int32_t* columns;
  const int32_t* offsets;  ///< Optional.
  int64_t slots;
  int64_t examples;
  int64_t values;
  int64_t output_stride;
  bool takes_mean;
};

/// A thread for each float of the output.
struct Pool {
  BagShape bags;
  const int32_t* index;
  const int32_t* places;
  const float* source;
  int64_t source_stride;
  float* output;
};

/// A batch's keys, sorted so that each one's occurrences are together and in their order.
struct Occurrences {
  BagShape bags;
  const int32_t* index;   ///< [count]
  const int32_t* bag;     ///< [count]
  const int32_t* starts;  ///< [distinct + 1]
  const float* gradient;
  const float* clicks;  ///< Optional.
  float scale;
  int64_t count;
  float* pieces;  ///< [count / piece_keys + 1, values + counts]: the sums of all pieces but a key's first.
};

/// A warp for each `piece_keys` occurrences, among which at most one such piece begins.
struct SumPieces {
  Occurrences occurrences;
};

/// A warp a distinct key.
struct Update {
  Rule rule;
  Layout layout;
  float* rows;
  const int32_t* places;
  float* sums;
  int64_t distinct;
};

/// Likewise. It fills the sums, and goes on to update the rows unless they are null.
struct Merge {
  Occurrences occurrences;
  Update update;
};

using Kernel = std::variant<Claim, Pool, SumPieces, Merge, Update>;

}  // namespace burnish::sparse::cuda
