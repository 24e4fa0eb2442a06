#pragma once

// The CPU kernels' arguments. kernels/ is compiled once for each instruction set, so it sees pointers and
// sizes but no ATen: the linker keeps one copy of an inline function, which might be one that the processor
// cannot run. A null pointer is an absent tensor. Arguments named after a public operator's have its meaning.

#include <cstdint>

#include "burnish/core/random.h"
#include "burnish/ops/heads.h"

namespace burnish::ops::cpu {

/// Contiguous values in the compute dtype.
struct Array {
  void* data = nullptr;
  bool is_bfloat16 = false;
};

/// A factor of a matrix product. Its lines are the left factor's rows or the right one's columns.
struct Factor {
  Array values;
  int64_t lines = 0;
  int64_t inner = 0;
  int64_t line_stride = 0;
  int64_t inner_stride = 0;
};

struct FloatMatrix {
  float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

/// Products advance along the inner dimension by words of 32 bits: one float32, or a pair of bfloat16.
using Word = uint32_t;

inline constexpr int64_t cache_line_words = 16;

/// Rows of a left panel.
inline constexpr int64_t panel_rows = 6;

/// out [rows, columns] = addend + left · right, in panels.
///
/// Word w of row r in left panel p is left[p * panel_stride + r * row_stride + w * word_stride]. In right
/// panel p, the columns' words w lie together from right[p * right_panel_stride + w * right_word_stride], and
/// whole vectors of them are read.
struct PanelProduct {
  const Word* left;
  int64_t panel_stride, row_stride, word_stride;
  const Word* right;
  int64_t right_panel_stride, right_word_stride;
  int64_t rows, columns, words;
  bool is_bfloat16;
  bool streams;  ///< Whether `left` and `out` are too large to be in the cache, and so worth prefetching.
  FloatMatrix addend, out;
};

struct NormArguments {
  int64_t width;
  float epsilon;
  Array weight, bias;
};

struct NormForward {
  NormArguments norm;
  const float* residual;
  Array delta;
  float* sum;
  Array normed;
};

struct NormBackward {
  NormArguments norm;
  Array normed_gradient;
  const float* sum_gradient;
  const float* sum;
  float* result;
};

/// With an `output_gradient`, `result` is the input's gradient, and otherwise the output.
struct ActivationArguments {
  int64_t width;  ///< Of the output.
  Array input, output_gradient, result;
};

struct RopeArguments {
  Heads heads;
  Array qkv;
  const float* rotation;
  float direction;  ///< 1 turns forward and -1 back.
  Array keys, values;
  const int64_t* slots;
};

struct DropoutArguments {
  int64_t width;
  Array input, output;
  const int64_t* keys;
  int64_t site;
  float probability;
};

struct AdamArguments {
  float *master, *gradient, *first_moment, *second_moment;
  Array compute;
  float gradient_scale, first_rate, beta2, second_rate, epsilon, decay, step_size, spread_scale;
};

struct HeadArguments {
  int64_t vocabulary;
  float temperature;
  const float* logits;
  const int64_t* targets;
  float *log_probs, *entropy, *is_top, *log_sum_exp;
  const float *by_log_prob, *by_entropy;
  Array by_logit;
};

struct SamplerArguments {
  int64_t vocabulary;
  float temperature;
  int64_t top_k;
  float top_p, min_p, repetition_penalty;
  const float* logits;
  const int64_t *keys, *positions;
  const bool* seen;
  int64_t* tokens;
  float* log_probs;
};

/// Attention takes this many queries, and this many keys, at a time.
inline constexpr int64_t tile_queries = 32;
inline constexpr int64_t block_keys = 48;

/// One segment and one query head, in float32. With a `gradient` it is the backward pass.
struct SegmentArguments {
  Heads heads;
  int64_t window;
  const float* qkv;
  float *output, *log_sum_exp;
  const float* output_gradient;
  float* gradient;  ///< [tokens, 3, heads.query_width()]: `qkv` with a key and value a query head.
  int64_t head, start, length, position;
  /// [positions, heads.width]. The prefixes' scaled keys and values are there, and the segment's go on top.
  float *keys, *values, *key_gradients, *value_gradients;
};

struct PagedArguments {
  Heads heads;
  int64_t window, most_pages;
  Array qkv, keys, values;
  const int64_t *pages, *prompt_lengths, *positions;
  Array output;
  float* log_sum_exp;
};

/// The rows (or elements) from `first` up to `last`: one thread's share.
struct Range {
  int64_t first = 0;
  int64_t last = 0;
};

/// The kernels of one instruction set. Each runs on the calling thread.
struct Kernels {
  int64_t panel_columns;  ///< Of a right panel.

  /// Write [panels, words, lines of a panel], filled out with zeros.
  void (*pack_left)(const Factor&, Word* out);
  void (*pack_right)(const Factor&, Word* out);
  void (*multiply)(const PanelProduct&);

  void (*add_norm)(const NormForward&, Range);
  /// Adds the rows' gradients of weight and bias into the optional `totals` [2, width].
  void (*add_norm_backward)(const NormBackward&, Range, float* totals);
  void (*swiglu)(const ActivationArguments&, Range);
  void (*gelu)(const ActivationArguments&, Range);
  void (*rope_and_store)(const RopeArguments&, Range);
  void (*dropout)(const DropoutArguments&, Range);

  float (*sum_of_squares)(const float*, Range);
  void (*adamw)(const AdamArguments&, Range);

  void (*score_logits)(const HeadArguments&, Range);
  void (*logit_gradients)(const HeadArguments&, Range);
  /// `scratch` holds two rows of logits.
  void (*sample)(const SamplerArguments&, Range, float* scratch);
  /// `scratch` holds tile_queries * (positions + 5 * heads.width + 2 * block_keys + 2) floats.
  void (*attend_segment)(const SegmentArguments&, float* scratch);
  /// `scratch` holds a page of one head, then for each query 2 * heads.width + most_pages * page_tokens
  /// floats.
  void (*paged_attention)(const PagedArguments&, Range, int64_t key_head, float* scratch);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bfloat16_kernels;

/// Those of the instruction set that ATen uses, which the environment's ATEN_CPU_CAPABILITY can lower.
const Kernels& kernels();

}  // namespace burnish::ops::cpu
