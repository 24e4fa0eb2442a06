#pragma once

// The arguments of the CPU kernels. kernels/ is compiled once for each instruction set, so it must not
// include ATen: the linker keeps only one copy of an inline function, and might keep one that this processor
// cannot run. A null pointer stands for an undefined tensor. An argument means the same as the public
// operator's argument of that name.

#include <cstdint>

#include "burnish/ops/adamw_arguments.h"
#include "burnish/ops/heads.h"
#include "burnish/ops/quantized_layout.h"
#include "burnish/ops/recurrent_arguments.h"

namespace burnish::ops::cpu {

/// Contiguous values in the compute dtype.
struct Array {
  void* data = nullptr;
  bool is_bfloat16 = false;
};

/// An operand of a matrix product. Its lines are the rows of the left operand or the columns of the right
/// one.
struct Operand {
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

/// GEMM kernels step along the inner dimension in 32-bit words, each one float32 or a pair of bfloat16.
using Word = uint32_t;

inline constexpr int64_t cache_line_words = 16;

/// The number of rows in a packed panel of the left operand (MR in BLIS).
inline constexpr int64_t panel_rows = 6;

/// Computes out [rows, columns] = addend + left · right, from operands that are packed into panels.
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
  bool prefetches;  ///< Whether `left` and `out` are too large to be in the cache, and so worth prefetching.
  FloatMatrix addend, out;
};

struct NormArguments {
  int64_t width;
  float epsilon, weight_offset;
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

/// The backward pass has both gradients, and `output` is optional in it.
struct ActivationArguments {
  int64_t width;  ///< The width of the output.
  Array input, output, output_gradient, input_gradient;
};

struct RopeArguments {
  AttentionShape heads;
  Array qkv;
  const float* rotation;
  int64_t rotation_width;
  float direction;  ///< 1 for the forward pass, and -1 for the inverse rotation.
  Array keys, values;
  const int64_t* slots;
};

/// In the backward pass, `qkv` is its gradient.
struct QkNormArguments {
  AttentionShape heads;
  NormArguments query_norm, key_norm;
  Array qkv, unnormed;
};

struct DropoutArguments {
  int64_t width;
  Array input, output;
  const int64_t* keys;
  int64_t site;
  float probability;
};

/// An 8-bit code, with tables that find a value's nearest entry in two reads.
struct DynamicCode {
  float map[256];
  float bounds[256];        ///< The largest value that gets each code.
  uint8_t lowest[1 << 16];  ///< By a float's high half, the lower of the two codes that it can get.
};

/// It has either `values` or the rest.
struct Moment {
  float* values;
  uint8_t* codes;
  float* scales;
  const DynamicCode* code;
};

struct AdamArguments {
  Array master, compute;
  float* gradient;
  Moment first, second;
  int64_t size;
  AdamFactors factors;
};

/// Decodes a part of a matrix into `out` [rows, columns].
struct DequantizeArguments {
  QuantizedRows matrix;
  int64_t first_row;
  int first_column, columns;
  Array out;
};

struct HeadArguments {
  int64_t vocabulary;
  float temperature;
  const float* logits;
  const int64_t* targets;
  float *log_probs, *entropy, *is_argmax, *log_sum_exp;
  const float *grad_log_prob, *grad_entropy;
  Array grad_logits;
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

/// The tile sizes of attention: how many queries and how many keys it processes at a time.
inline constexpr int64_t tile_queries = 32;
inline constexpr int64_t block_keys = 48;

/// The attention of one segment and one query head, in float32. If `gradient` is given, the kernel runs the
/// backward pass.
struct SegmentArguments {
  AttentionShape heads;
  float scale;
  int64_t window;
  const float* qkv;
  float *output, *log_sum_exp;
  const float* output_gradient;
  /// [tokens, 3, heads.query_width()]: like `qkv`, but with a key and a value for each query head.
  float* gradient;
  int64_t head, start, length, position;
  /// Stacks of shape [positions, heads.head_dim]. They already hold the prefixes' scaled keys and values, and
  /// the kernel appends the segment's.
  float *keys, *values, *key_gradients, *value_gradients;
};

struct PagedArguments {
  AttentionShape heads;
  float scale;
  int64_t window, max_pages;
  Array qkv, keys, values;
  const int64_t *pages, *prompt_lengths, *positions;
  Array output;
  float* log_sum_exp;
};

/// In the backward pass, `output` is its gradient.
struct ConvArguments {
  int64_t taps, channels;
  int64_t width;  ///< Of the input and its gradient.
  Array input, output, input_gradient;
  const float* weight;  ///< [taps, channels]
  const int64_t *sources, *reader_starts, *readers;
};

struct DeltaStepArguments {
  DeltaShape shape;
  Array qkv, output;
  const float *log_decay, *beta;
  float* states;
  const int64_t* slots;
};

/// One thread's rows or elements, [first, last).
struct Range {
  int64_t first = 0;
  int64_t last = 0;
};

/// The kernels of one instruction set. Each runs on the calling thread.
struct Kernels {
  int64_t panel_columns;  ///< The number of columns in a panel of the right operand (NR in BLIS).
  int64_t dot_columns;

  /// These write [panels, words, lines per panel], padded with zeros.
  void (*pack_left)(const Operand&, Word* out);
  void (*pack_right)(const Operand&, Word* out);
  void (*multiply)(const PanelProduct&);
  /// For at most `dot_columns` columns. Each line of both operands is contiguous and fills whole cache lines,
  /// and a right panel is one column.
  void (*multiply_by_dots)(const PanelProduct&);
  void (*dequantize)(const DequantizeArguments&, Range);

  void (*add_norm)(const NormForward&, Range);
  /// Accumulates the weight and bias gradients into the optional `totals` [2, width].
  void (*add_norm_backward)(const NormBackward&, Range, float* totals);
  void (*swiglu)(const ActivationArguments&, Range);
  void (*geglu)(const ActivationArguments&, Range);
  void (*gelu)(const ActivationArguments&, Range);
  void (*rope_and_store)(const RopeArguments&, Range);
  void (*qk_norm)(const QkNormArguments&, int64_t row);
  /// Accumulates the query and key weights' gradients into the optional `totals` [2, heads.head_dim].
  void (*qk_norm_backward)(const QkNormArguments&, int64_t row, float* totals);
  void (*dropout)(const DropoutArguments&, Range);

  float (*sum_of_squares)(const float*, Range);
  /// The range counts blocks of `moment_block` elements.
  void (*adamw)(const AdamArguments&, Range);

  void (*score_logits)(const HeadArguments&, Range);
  void (*logit_gradients)(const HeadArguments&, Range);
  /// `scratch` holds two rows of logits.
  void (*sample)(const SamplerArguments&, Range, float* scratch);
  /// `scratch` holds tile_queries * (positions + 5 * heads.head_dim + 2 * block_keys + 2) floats.
  void (*attend_segment)(const SegmentArguments&, float* scratch);
  /// `scratch` holds a page of one head, then for each query 2 * heads.head_dim + most_pages * page_tokens
  /// floats.
  void (*paged_attention)(const PagedArguments&, Range, int64_t key_head, float* scratch);

  /// With `totals` [taps, channels], into which it accumulates the weight's gradient, this is the backward
  /// pass.
  void (*causal_conv)(const ConvArguments&, Range, float* totals);
  void (*conv_input_gradient)(const ConvArguments&, Range);
  /// `scratch` holds `delta_scratch_floats` and one more state.
  void (*delta_chunks)(const DeltaChunks<float>&, int64_t task, float* scratch);
  void (*bfloat16_delta_chunks)(const DeltaChunks<uint16_t>&, int64_t task, float* scratch);
  void (*delta_step)(const DeltaStepArguments&, Range);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bfloat16_kernels;

/// Returns the kernels for the instruction set that ATen uses. The environment variable ATEN_CPU_CAPABILITY
/// can select a lower one.
const Kernels& kernels();

}  // namespace burnish::ops::cpu
