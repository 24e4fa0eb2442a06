#pragma once

// The arguments and launch configuration of every kernel. This file includes neither ATen nor CUDA, and the
// kernel bodies are in kernels/. `T` is the compute type. All arrays are contiguous, and an optional array
// may be null.

#include <cstdint>
#include <variant>

#include "burnish/ops/adamw_arguments.h"
#include "burnish/ops/heads.h"
#include "burnish/ops/quantized_layout.h"
#include "burnish/ops/recurrent_arguments.h"

namespace burnish::ops::cuda {

struct Bfloat16 {
  uint16_t bits;
};

struct Half {
  uint16_t bits;
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
};

/// The number of elements in one thread's vectorised load or store.
inline constexpr int pack_size = 4;
inline constexpr int block_threads = 256;
inline constexpr int warp_lanes = 32;
inline constexpr int block_warps = block_threads / warp_lanes;
/// The number of elements that a block loads or stores at once.
inline constexpr int tile_size = block_threads * pack_size;

/// Grid: one block per token.
template <typename T>
struct AddNorm {
  const float* residual;
  const T* delta;  ///< Optional. `sum` is null when this is.
  const T* weight;
  const T* bias;  ///< Optional.
  float* sum;
  T* normed;
  int64_t width;
  float epsilon;
  float weight_offset;
};

/// Grid: any number of blocks, in a grid-stride loop over the tokens.
template <typename T>
struct AddNormBackward {
  const T* normed_gradient;
  const float* residual_gradient;  ///< Optional.
  const float* sum;
  const T* weight;
  float* sum_gradient;
  float* weight_partials;  ///< Optional [blocks, width]: each block accumulates its partial sum here.
  float* bias_partials;    ///< Optional [blocks, width].
  int64_t tokens;
  int64_t width;
  float epsilon;
  float weight_offset;
  bool is_centred;
};

/// Grid: tokens, tiles of the output's width.
template <typename T>
struct Activate {
  const T* input;
  T* output;                 ///< Optional in the backward pass, where it may be `output_gradient`.
  const T* output_gradient;  ///< Given only in the backward pass, like `input_gradient`.
  T* input_gradient;
  int64_t width;
  bool is_gated;
  bool is_gelu;  ///< Otherwise SiLU, which is always gated.
};

/// Grid: tokens, tiles.
template <typename T>
struct Dropout {
  const T* input;
  const int64_t* keys;
  T* output;
  int64_t width;
  int64_t site;
  uint64_t threshold;  ///< An element is dropped if its random bits are below this.
  float keep_probability;
};

/// Grid: one block per token.
template <typename T>
struct Rope {
  T* qkv;
  const float* rotation;  ///< Optional.
  const int64_t* slots;   ///< Optional. The cache is written only if this is given.
  T* cached_keys;
  T* cached_values;
  AttentionShape heads;
  int rotation_width;  ///< 0 if there is no rotation.
  float direction;     ///< 1 for the forward pass, and -1 for the inverse rotation.
};

template <typename T>
struct QkNormWeights {
  const T* query;
  const T* key;
  float query_epsilon;
  float key_epsilon;
  float query_offset;
  float key_offset;
};

/// Grid: one block per token.
template <typename T>
struct QkNormRope {
  Rope<T> rope;
  QkNormWeights<T> norm;
  T* unnormed;
};

/// Grid: any number of blocks, in a grid-stride loop over the tokens.
template <typename T>
struct QkNormRopeBackward {
  Rope<T> rope;  ///< The inverse rotation of the gradient.
  QkNormWeights<T> norm;
  const T* unnormed;
  /// Optional [blocks * block_warps, 2, head_dim]: each warp accumulates its sums for queries and keys here.
  float* weight_partials;
  int64_t tokens;
};

inline constexpr int max_lora_adapters = 4;
/// The part of the output that one block of `LoraExpand` computes.
inline constexpr int lora_tile_tokens = 16;
inline constexpr int lora_tile_columns = 128;

/// One adapter's rows of `up` and columns of `out`.
struct LoraSlice {
  int64_t first_row;
  int64_t first_column;
  int64_t columns;
};

/// Grid: tiles of tokens, tiles of the widest adapter's columns, adapters.
template <typename T>
struct LoraExpand {
  const T* low_rank;
  const T* up;
  T* out;
  int64_t tokens;
  int64_t width;
  int64_t rank;
  float scale;
  LoraSlice slices[max_lora_adapters];
};

/// The rows and the columns of a product that one block computes.
inline constexpr int product_tile = 128;

/// Grid: tiles of the picks plus one for each expert, tiles of the columns.
template <typename T>
struct GroupedMatmul {
  const int64_t* picks;
  const int64_t* offsets;
  const T* left;
  const T* right;  ///< It has the three strides below.
  T* out;
  int64_t expert_stride;
  int64_t inner_stride;
  int64_t column_stride;
  int experts;
  int inner;
  int columns;
  int picks_per_row;
  bool adds;
};

/// The same grid. `product` has no `right` and no strides.
template <typename T>
struct QuantizedGroupedMatmul {
  GroupedMatmul<T> product;
  QuantizedRows weights;
  bool is_transposed;
};

/// Grid: rows, tiles.
template <typename T>
struct Dequantize {
  QuantizedRows matrix;
  T* out;
};

inline constexpr int quantized_tile_outputs = 16;
inline constexpr int quantized_tile_tokens = 64;

/// Grid: tiles of the outputs, tiles of the tokens.
template <typename T>
struct QuantizedLinear {
  QuantizedRows weight;
  const T* input;
  const T* bias;  ///< Optional.
  T* out;
  int64_t out_stride;
  int tokens;
  int outputs;
};

/// Grid: tiles of the rows, tiles of the columns, experts.
template <typename T>
struct GroupedWeightGradient {
  const int64_t* picks;
  const int64_t* offsets;
  const T* left;
  const T* right;
  float* sum;  ///< It has the two strides below.
  int64_t expert_stride;
  int64_t row_stride;
  int rows;
  int columns;
  int picks_per_left_row;
  int picks_per_right_row;
};

/// Grid: any number of blocks in a grid-stride loop over the tokens, tiles of the channels.
template <typename T>
struct CausalConv {
  const T* input;
  const float* weight;  ///< [taps, channels]
  const int64_t* sources;
  T* output;               ///< In the backward pass it holds its gradient, and gets the gradient before SiLU.
  float* weight_partials;  ///< [blocks, taps, channels], given only in the backward pass.
  int64_t tokens;
  int64_t channels;
  int64_t width;
  int taps;
};

/// Grid: tokens, tiles of the channels.
template <typename T>
struct ConvInputGradient {
  const T* gradient;
  const float* weight;
  const int64_t* reader_starts;
  const int64_t* readers;
  T* input_gradient;
  int64_t channels;
  int64_t width;
  int taps;
};

/// Grid: rows, value heads. `DeltaChunks` has any number of blocks, in a grid-stride loop over its tasks.
template <typename T>
struct DeltaStep {
  DeltaShape shape;
  const T* qkv;
  const float* log_decay;
  const float* beta;
  const int64_t* slots;
  float* states;
  T* output;
};

/// Builds the gradient of `qkv` by summing over the sequences that each hold a copy of a prefix. Grid: one
/// block per token.
template <typename T>
struct CollectQkvGradient {
  const T* queries;           ///< [tokens, query_width]
  const T* keys;              ///< [all sequences' keys, key_width]
  const T* values;            ///< [all sequences' keys, key_width]
  const int32_t* key_starts;  ///< [sequences + 1]
  /// [tokens, 3]: the first sequence that holds the token, one past the last, and the token's position.
  const int32_t* copies;
  T* qkv;
  int64_t query_width;
  int64_t key_width;
};

/// The maximum number of query heads, and of output columns, that one block of `PagedAttention` computes.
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
  T* output;  ///< Written if there is one split.
  /// Written if there are several: [splits, sequences * heads.num_heads, heads.head_dim].
  float* split_outputs;
  float* log_sum_exp;  ///< [splits, sequences * heads.num_heads]
  AttentionShape heads;
  int64_t sequences;
  int64_t max_pages;
  int64_t window;
  int tile_queries;
  float scale;
};

/// Grid: sequences times query heads, tiles of `attention_tile_columns` columns.
template <typename T>
struct MergeSplits {
  const float* split_outputs;
  const float* split_log_sum_exp;
  T* output;
  float* log_sum_exp;
  int64_t splits;
  int64_t width;
};

/// Grid: one block per token.
struct ScoreLogits {
  const float* logits;
  const int64_t* targets;
  float* log_probs;
  float* entropy;
  float* is_argmax;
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

/// Grid: one block per row.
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

/// Grid: any number of blocks, in a grid-stride loop over the tiles.
struct SumOfSquares {
  const float* values;
  float* partials;  ///< [blocks]
  int64_t size;
};

/// It has either `values` or the rest.
struct Moment {
  float* values;
  uint8_t* codes;
  float* scales;
  const float* map;
};

/// Grid: one block per tile.
struct AdamW {
  float* master;      ///< Null for stochastic rounding, which reads `compute`.
  Bfloat16* compute;  ///< Optional.
  float* gradient;
  Moment first;
  Moment second;
  int64_t size;
  AdamFactors factors;
};

template <template <typename> class... Typed>
using KernelsWith = std::variant<ScoreLogits, Sample, SumOfSquares, AdamW, Typed<float>...,
                                 Typed<Bfloat16>..., Typed<Half>...>;

using Kernel = KernelsWith<AddNorm, AddNormBackward, Activate, Dropout, Rope, QkNormRope, QkNormRopeBackward,
                           LoraExpand, GroupedMatmul, QuantizedGroupedMatmul, Dequantize, QuantizedLinear,
                           GroupedWeightGradient, CausalConv, ConvInputGradient, DeltaChunks, DeltaStep,
                           CollectQkvGradient, PagedAttention, MergeSplits, LogitGradients>;

/// The number of threads per block. Kernels that scan a whole vocabulary need more loads in flight.
template <typename Arguments>
inline constexpr int threads_of = block_threads;
template <>
inline constexpr int threads_of<ScoreLogits> = 512;
template <>
inline constexpr int threads_of<Sample> = 1024;

}  // namespace burnish::ops::cuda
