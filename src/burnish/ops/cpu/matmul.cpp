// Cache-blocked GEMM. A block of the right operand is packed and stays in the L2 cache, while panels of the
// left operand stream past it. The left operand is read in place when its rows are contiguous. Products that
// a library does faster go to it.

#include <ATen/cpu/Utils.h>

#include "burnish/core/device.h"
#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/mkl.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {
namespace {

constexpr int64_t right_block_words = 73728;
constexpr int64_t left_block_words = 1 << 19;
constexpr int64_t min_block_columns = 128;
constexpr int64_t few_rows = 192;
constexpr int64_t min_dot_words = 128;  // A shorter dot product spends most of its time summing lanes.
constexpr int64_t decoded_rows = 4 * panel_rows;

/// out = addend + left · right
struct Product {
  Operand left;
  Operand right;
  FloatMatrix addend;
  FloatMatrix out;
  /// If it has bytes, the left operand is these rows from `first_row`, and `left` gives only its shape and
  /// dtype.
  QuantizedRows quantized;
  int64_t first_row = 0;
  bool may_use_dots = false;  ///< Dot products add in another order than tiles do.

  int64_t per_word() const { return left.values.is_bfloat16 ? 2 : 1; }
};

Operand operand(const Tensor& matrix, int64_t line_dimension) {
  const int64_t inner = 1 - line_dimension;
  return {array(matrix), matrix.size(line_dimension), matrix.size(inner), matrix.stride(line_dimension),
          matrix.stride(inner)};
}

FloatMatrix float_matrix(const Tensor& matrix) {
  return matrix.defined() ? FloatMatrix{pointer(matrix), matrix.stride(0), matrix.stride(1)} : FloatMatrix{};
}

/// Returns a slice of at most `lines` lines starting at `line`, and `inner` elements starting at `first`.
Operand slice_of(Operand whole, int64_t line, int64_t lines, int64_t first, int64_t inner) {
  const int64_t offset = line * whole.line_stride + first * whole.inner_stride;
  whole.values.data = static_cast<char*>(whole.values.data) + offset * (whole.values.is_bfloat16 ? 2 : 4);
  whole.lines = std::min(lines, whole.lines - line);
  whole.inner = std::min(inner, whole.inner - first);
  return whole;
}

FloatMatrix slice_of(FloatMatrix whole, int64_t row, int64_t column) {
  if (whole.data) whole.data += row * whole.row_stride + column * whole.column_stride;
  return whole;
}

Product slice_of(const Product& whole, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {slice_of(whole.left, row, rows, 0, whole.left.inner),
          slice_of(whole.right, column, columns, 0, whole.left.inner),
          slice_of(whole.addend, row, column),
          slice_of(whole.out, row, column),
          whole.quantized,
          whole.first_row + row,
          whole.may_use_dots};
}

Product transposed(const Product& product) {
  const auto flip = [](FloatMatrix matrix) {
    return FloatMatrix{matrix.data, matrix.column_stride, matrix.row_stride};
  };
  return {product.right, product.left, flip(product.addend), flip(product.out)};
}

/// Whether each line of the operand is a contiguous array of whole words, so that it needs no packing as a
/// left panel.
bool is_in_words(const Operand& operand) {
  if (operand.inner_stride != 1) return false;
  return !operand.values.is_bfloat16 ||
         (operand.inner % 2 == 0 && operand.line_stride % 2 == 0 &&
          reinterpret_cast<uintptr_t>(operand.values.data) % sizeof(Word) == 0);
}

/// Returns a block size, a multiple of `unit`, that splits `length` evenly into blocks of at most about
/// `limit`.
int64_t balanced_block_size(int64_t length, int64_t limit, int64_t unit) {
  return round_up(divide_up(length, divide_up(length, limit)), unit);
}

/// Multiplies by one block of the right operand, from `first_word` on. Each band of a quantised left operand
/// is decoded into the cache just before it is used.
void multiply_decoding(const Product& product, PanelProduct block, int64_t first_word, Word* decoded) {
  const PanelProduct whole = block;
  block.left = decoded;
  block.row_stride = block.words;
  block.panel_stride = panel_rows * block.words;
  block.prefetches = false;
  for (int64_t row = 0; row < whole.rows; row += decoded_rows) {
    block.rows = std::min(decoded_rows, whole.rows - row);
    block.addend = slice_of(whole.addend, row, 0);
    block.out = slice_of(whole.out, row, 0);
    kernels().dequantize({.matrix = product.quantized,
                          .first_row = product.first_row + row,
                          .first_column = static_cast<int>(first_word * product.per_word()),
                          .columns = static_cast<int>(block.words * product.per_word()),
                          .out = {decoded, block.is_bfloat16}},
                         {0, block.rows});
    kernels().multiply(block);
  }
}

/// Loops over the blocks of the right operand. `panels` describes the whole left operand.
void multiply_blocks(const Product& product, const PanelProduct& panels, Word* packed) {
  const int64_t unit = kernels().panel_columns;
  const int64_t per_word = product.per_word();
  const int64_t all_columns = product.right.lines;
  const int64_t narrowest = std::min(round_up(all_columns, unit), min_block_columns);
  const int64_t words = balanced_block_size(panels.words, right_block_words / narrowest, cache_line_words);
  const int64_t columns = balanced_block_size(all_columns, right_block_words / words / unit * unit, unit);
  for (int64_t column = 0; column < all_columns; column += columns) {
    for (int64_t word = 0; word < panels.words; word += words) {
      const Operand right = slice_of(product.right, column, columns, word * per_word, words * per_word);
      kernels().pack_right(right, packed);
      PanelProduct block = panels;
      block.left += word * panels.word_stride;
      block.right = packed;
      block.columns = right.lines;
      block.words = divide_up(right.inner, per_word);
      block.right_panel_stride = unit * block.words;
      block.right_word_stride = unit;
      block.out = slice_of(product.out, 0, column);
      block.addend = word == 0 ? slice_of(product.addend, 0, column) : block.out;
      if (product.quantized.bytes) {
        multiply_decoding(product, block, word, packed + right_block_words);
      } else {
        kernels().multiply(block);
      }
    }
  }
}

void multiply_on_this_thread(const Product& product) {
  const Operand& left = product.left;
  const int64_t words = divide_up(left.inner, product.per_word());
  PanelProduct panels{
      .rows = left.lines, .words = words, .is_bfloat16 = left.values.is_bfloat16, .prefetches = true};
  if (is_in_words(left)) {
    panels.left = static_cast<const Word*>(left.values.data);
    panels.row_stride = left.line_stride / product.per_word();
    panels.panel_stride = panel_rows * panels.row_stride;
    panels.word_stride = 1;
    if (product.may_use_dots && product.right.lines <= kernels().dot_columns && is_in_words(product.right) &&
        words >= min_dot_words && words % cache_line_words == 0) {
      panels.right = static_cast<const Word*>(product.right.values.data);
      panels.right_panel_stride = product.right.line_stride / product.per_word();
      panels.columns = product.right.lines;
      panels.addend = product.addend;
      panels.out = product.out;
      return kernels().multiply_by_dots(panels);
    }
    return multiply_blocks(product, panels,
                           static_cast<Word*>(scratch(right_block_words + decoded_rows * words)));
  }
  const int64_t rows =
      balanced_block_size(left.lines, std::max<int64_t>(left_block_words / words, 384), panel_rows);
  auto* packed_right = static_cast<Word*>(scratch(right_block_words + rows * words));
  Word* packed_left = packed_right + right_block_words;
  panels.left = packed_left;
  panels.row_stride = 1;
  panels.panel_stride = panel_rows * words;
  panels.word_stride = panel_rows;
  for (int64_t row = 0; row < left.lines; row += rows) {
    const Product band = slice_of(product, row, rows, 0, product.right.lines);
    kernels().pack_left(band.left, packed_left);
    panels.rows = band.left.lines;
    multiply_blocks(band, panels, packed_right);
  }
}

/// Chooses how many row blocks to split the output into, so that each thread has the least data to read and
/// pack.
int64_t row_bands(const Product& product, int64_t threads) {
  const auto edges = [&](int64_t bands) {
    return product.left.lines / bands + product.right.lines / (threads / bands);
  };
  int64_t best = 1;
  for (int64_t bands = 2; bands <= threads; ++bands) {
    if (threads % bands == 0 && edges(bands) < edges(best)) best = bands;
  }
  return best;
}

void multiply_in_parallel(const Product& product) {
  constexpr int64_t min_work = 1 << 17;
  const int64_t work = product.left.lines * product.left.inner * round_up(product.right.lines, 8);
  const int64_t threads =
      std::clamp<int64_t>(work / min_work, 1, at::in_parallel_region() ? 1 : at::get_num_threads());
  const int64_t bands = row_bands(product, threads);
  const int64_t rows = round_up(divide_up(product.left.lines, bands), panel_rows);
  const int64_t columns = round_up(divide_up(product.right.lines, threads / bands), kernels().panel_columns);
  at::parallel_for(0, threads, 1, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const int64_t row = index % bands * rows;
      const int64_t column = index / bands * columns;
      if (row >= product.left.lines || column >= product.right.lines) continue;
      multiply_on_this_thread(slice_of(product, row, rows, column, columns));
    }
  });
}

/// Does the same as `add_product` through LibTorch, in the dtype of `out`.
void add_libtorch_product(const Tensor& addend, const Tensor& left, const Tensor& right, Tensor out) {
  const at::ScalarType dtype = out.scalar_type();
  at::addmm_out(out, addend.defined() ? addend.to(dtype) : out, left.to(dtype), right.to(dtype),
                /*beta=*/addend.defined() ? 1 : 0);
}

bool is_intel() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

bool has_amx() {
  static const bool is_enabled = at::cpu::init_amx();
  return is_enabled;
}

enum class Library { none, libtorch, mkl };

/// The choice depends only on the processor and the shapes, so that a run gives the same bits each time.
Library choose_library(const Tensor& left, const Tensor& right, const Tensor& out) {
  if (left.numel() == 0 || right.numel() == 0) return Library::libtorch;
  // The libraries pack the weights, which only AMX or many rows can make up for.
  if (out.scalar_type() == at::kBFloat16) {
    const bool is_faster = has_bfloat16(at::kCPU) && (has_amx() || left.size(0) > few_rows);
    return is_faster ? Library::libtorch : Library::none;
  }
  // MKL uses its best kernels only on Intel's processors.
  const bool is_large = std::min({left.size(0), left.size(1), right.size(1)}) > few_rows;
  const bool is_faster = is_large && (left.scalar_type() == at::kFloat ? is_intel() : has_amx());
  return is_faster && mkl_can_multiply(left, right, out) ? Library::mkl : Library::none;
}

/// Gives `multiply` the addend and the output in float32.
template <typename Multiply>
void in_float32(const Tensor& addend, const Tensor& out, Multiply multiply) {
  const bool is_bfloat16 = out.scalar_type() == at::kBFloat16;
  const Tensor wide_addend = addend.defined() ? addend.to(at::kFloat) : addend;
  const Tensor wide_out = is_bfloat16 ? out.new_empty(out.sizes(), at::kFloat) : out;
  multiply(float_matrix(wide_addend), float_matrix(wide_out));
  if (is_bfloat16) out.copy_(wide_out);
}

/// Computes out = addend + left · right. The optional `addend` has the shape of `out` and may alias it.
void add_product(const Tensor& addend, const Tensor& left, const Tensor& right, const Tensor& out,
                 bool may_use_dots = true) {
  const Library library = choose_library(left, right, out);
  if (library == Library::libtorch) return add_libtorch_product(addend, left, right, out);
  if (library == Library::mkl) {
    if (addend.defined() && !addend.is_same(out)) out.copy_(addend);
    return mkl_matmul(left, right, out, addend.defined() ? Write::add : Write::replace);
  }
  in_float32(addend, out, [&](FloatMatrix wide_addend, FloatMatrix wide_out) {
    Product product{operand(left, 0), operand(right, 1), wide_addend, wide_out};
    // With few rows, packing the weights would cost as much as the product itself. So compute the transposed
    // product, in which the weights are the left operand and need no packing.
    const bool transposes = product.left.lines <= few_rows && product.left.lines < product.right.lines &&
                            is_in_words(product.right);
    if (transposes) product = transposed(product);
    product.may_use_dots = may_use_dots;
    multiply_in_parallel(product);
  });
}

}  // namespace

void matmul(const Tensor& left, const Tensor& right, const Tensor& out, Write write) {
  add_product(write == Write::add ? out : Tensor(), left, right, out);
}

void expert_matmul(const Tensor& left, const Tensor& right, const Tensor& out, Write write) {
  add_product(write == Write::add ? out : Tensor(), left, right, out, /*may_use_dots=*/false);
}

void linear(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& out) {
  add_product(bias.defined() ? bias.expand_as(out) : bias, input, weight.t(), out);
}

void dequantize(const QuantizedMatrix& matrix, const Tensor& out) {
  const DequantizeArguments task{.matrix = {matrix.layout, pointer<uint8_t>(matrix.bytes)},
                                 .columns = matrix.layout.columns,
                                 .out = array(out)};
  launch(kernels().dequantize, task, out.size(0), out.size(1));
}

void quantized_linear(const Tensor& input, const QuantizedMatrix& weight, const Tensor& bias,
                      const Tensor& out) {
  in_float32(bias.defined() ? bias.expand_as(out) : bias, out, [&](FloatMatrix addend, FloatMatrix wide_out) {
    const Operand shape{
        .values = array(input), .lines = weight.rows(), .inner = input.size(1), .inner_stride = 1};
    Product product = transposed({operand(input, 0), shape, addend, wide_out});
    product.quantized = {weight.layout, pointer<uint8_t>(weight.bytes)};
    multiply_in_parallel(product);
  });
}

}  // namespace burnish::ops::cpu
