#pragma once

// Every kernel's arguments and launch shape, with no ATen and no CUDA. The bodies are in kernels/. `T` is the
// compute type, all arrays are contiguous, and an optional one is null when absent.

#include <cstdint>
#include <variant>

#include "burnish/ops/heads.h"

namespace burnish::ops::cuda {

struct Bfloat16 {
  uint16_t bits;
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
};

/// The elements that a thread moves at once.
inline constexpr int pack_size = 4;
inline constexpr int block_threads = 256;
/// The elements that a block moves at once.
inline constexpr int tile_size = block_threads * pack_size;

/// A block a token.
template <typename T>
struct AddNorm {
  const float* residual;
  const T* delta;  ///< Optional, and `sum` with it.
  const T* weight;
  const T* bias;  ///< Optional.
  float* sum;
  T* normed;
  int64_t width;
  float epsilon;
};

/// Any number of blocks, which take the tokens in turn.
template <typename T>
struct AddNormBackward {
  const T* normed_gradient;
  const float* later_gradient;  ///< Optional.
  const float* sum;
  const T* weight;
  float* sum_gradient;
  float* weight_shares;  ///< Optional [blocks, width], added to.
  float* bias_shares;    ///< Likewise.
  int64_t tokens;
  int64_t width;
  float epsilon;
  bool is_centred;
};

/// Grid: tokens, tiles of the output's width.
template <typename T>
struct Activate {
  const T* input;
  const T* output_gradient;  ///< If given, `result` is the input's gradient and not the output.
  T* result;
  int64_t width;
  bool is_gated;
};

/// Grid: tokens, tiles.
template <typename T>
struct Dropout {
  const T* input;
  const int64_t* keys;
  T* output;
  int64_t width;
  int64_t site;
  uint64_t threshold;  ///< Random bits below it drop an element.
  float kept_share;
};

/// A block a token.
template <typename T>
struct Rope {
  T* qkv;
  const float* rotation;  ///< Optional.
  const int64_t* slots;   ///< Optional, and the cache with it.
  T* cached_keys;
  T* cached_values;
  Heads heads;
  float direction;  ///< 1 turns, -1 turns back.
};

/// Forms the gradient of `qkv` from those of sequences that each have a copy of their prefix. A block a
/// token.
template <typename T>
struct CollectQkvGradient {
  const T* queries;           ///< [tokens, query_width]
  const T* keys;              ///< [all sequences' keys, key_width]
  const T* values;            ///< Likewise.
  const int32_t* key_starts;  ///< [sequences + 1]
  const int32_t* copies;  ///< [tokens, 3]: first sequence with the token, one past the last, its position.
  T* qkv;
  int64_t query_width;
  int64_t key_width;
};

/// The query heads, and the columns of their outputs, that a block of `PagedAttention` has room for.
inline constexpr int attention_tile_queries = 16;
inline constexpr int attention_tile_columns = 64;

/// Grid: tiles of the queries that read one key head, key heads times tiles of columns, splits of the pages.
template <typename T>
struct PagedAttention {
  const T* qkv;
  const T* cached_keys;
  const T* cached_values;
  const int64_t* pages;
  const int64_t* prompt_lengths;
  const int64_t* positions;
  T* output;             ///< With one split.
  float* split_outputs;  ///< With more: [splits, sequences * heads.queries, heads.width].
  float* log_sum_exp;    ///< [splits, sequences * heads.queries]
  Heads heads;
  int64_t sequences;
  int64_t most_pages;
  int64_t window;
  int tile_queries;
  float scale;
};

/// A block a sequence and query head.
template <typename T>
struct MergeSplits {
  const float* split_outputs;
  const float* split_log_sum_exp;
  T* output;
  float* log_sum_exp;
  int64_t splits;
  int64_t width;
};

/// A block a token.
struct ScoreLogits {
  const float* logits;
  const int64_t* targets;
  float* log_probs;
  float* entropy;
  float* is_top;
  float* log_sum_exp;
  int64_t vocabulary;
  float temperature;
};

/// Grid: tokens, tiles.
template <typename T>
struct LogitGradients {
  const float* logits;
  const int64_t* targets;
  const float* log_sum_exp;
  const float* entropy;
  const float* log_prob_gradients;
  const float* entropy_gradients;  ///< Optional.
  T* out;
  int64_t vocabulary;
  float temperature;
};

/// A block a row.
struct Sample {
  const float* logits;
  const int64_t* keys;
  const int64_t* positions;
  const bool* seen;  ///< Optional.
  int64_t* tokens;
  float* log_probs;
  int64_t vocabulary;
  bool is_greedy;
  float temperature;  ///< Above 0.
  int64_t top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
};

/// Any number of blocks, which take the tiles in turn.
struct SumOfSquares {
  const float* values;
  float* shares;  ///< [blocks]
  int64_t size;
};

/// A block a tile.
struct AdamW {
  float* master;
  Bfloat16* compute;  ///< Optional.
  float* gradient;
  float* first_moment;
  float* second_moment;
  int64_t size;
  float gradient_scale;
  float decay;       ///< 1 - learning rate * weight decay
  float first_rate;  ///< 1 - beta1
  float beta2;
  float second_rate;  ///< 1 - beta2
  float step_size;    ///< The learning rate over the first moment's bias correction.
  float second_correction_root;
  float epsilon;
};

template <template <typename> class... Typed>
using KernelsWith =
    std::variant<ScoreLogits, Sample, SumOfSquares, AdamW, Typed<float>..., Typed<Bfloat16>...>;

using Kernel = KernelsWith<AddNorm, AddNormBackward, Activate, Dropout, Rope, CollectQkvGradient,
                           PagedAttention, MergeSplits, LogitGradients>;

/// The threads in a kernel's block. Those that walk a whole vocabulary need more loads in flight.
template <typename Arguments>
inline constexpr int threads_of = block_threads;
template <>
inline constexpr int threads_of<ScoreLogits> = 512;
template <>
inline constexpr int threads_of<Sample> = 1024;

}  // namespace burnish::ops::cuda
