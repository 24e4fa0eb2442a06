#pragma once

// The GEMM micro-kernel. An output tile of 6 rows stays in registers, while each word of the left panel is
// broadcast and multiplied by vectors of the right panel.

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#include "burnish/ops/cpu/kernels/transpose.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

inline constexpr int64_t panel_columns = 2 * lanes;

/// With AVX-512's 32 registers a tile spans two right panels, which is a fifth faster on Intel's processors.
inline constexpr int64_t tile_vectors = lanes == 16 ? 4 : 2;
inline constexpr int64_t tile_columns = tile_vectors * lanes;

/// The prefetch distance, in words, for the right panels, which come from the L2 cache.
inline constexpr int64_t prefetch_words = 8;

template <bool is_bfloat16>
Floats multiply_add(Words left, Words right, Floats sum) {
  if constexpr (!is_bfloat16) return as<Floats>(left) * as<Floats>(right) + sum;
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, as<__m512bh>(left), as<__m512bh>(right));
#else
  sum += as<Floats>(left << 16) * as<Floats>(right << 16);
  return sum + as<Floats>(left & 0xffff0000) * as<Floats>(right & 0xffff0000);
#endif
}

inline float* element(const FloatMatrix& matrix, int64_t row, int64_t column) {
  return matrix.data + row * matrix.row_stride + column * matrix.column_stride;
}

/// Up to `panel_rows` rows by `tile_columns` columns of a product.
struct Tile {
  const Word* left;
  const Word* right;
  const float* addend;
  float* out;
  int64_t rows, columns;
  /// This tile's part of the next left panel, which it prefetches while it computes. It consists of `runs`
  /// arrays of the product's `words`.
  const Word* prefetch;
  int64_t runs, run_stride;
};

/// The slow path, for the last columns and for a transposed `out`. `sums` is [panel_rows, tile_columns].
[[gnu::noinline]] inline void write_scattered(const PanelProduct& product, const Tile& tile, float* sums) {
  const FloatMatrix addend = product.addend;
  const FloatMatrix out = product.out;
  for (int64_t row = 0; tile.addend && row < tile.rows; ++row) {
    for (int64_t column = 0; column < tile.columns; ++column) {
      sums[row * tile_columns + column] +=
          tile.addend[row * addend.row_stride + column * addend.column_stride];
    }
  }
  int64_t column = 0;
  for (; out.row_stride == 1 && tile.rows == panel_rows && column + 4 <= tile.columns; column += 4) {
    // Two squares that overlap cover the six rows.
    for (int64_t row = 0; row <= panel_rows - 4; row += panel_rows - 4) {
      transpose_quads(sums + row * tile_columns + column, tile_columns * sizeof(float),
                      tile.out + column * out.column_stride + row, out.column_stride * sizeof(float));
    }
  }
  for (; column < tile.columns; ++column) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      tile.out[row * out.row_stride + column * out.column_stride] = sums[row * tile_columns + column];
    }
  }
}

template <int64_t vectors>
[[gnu::always_inline]] inline void write_tile(const PanelProduct& product, const Tile& tile,
                                              const Floats (&sums)[panel_rows][vectors]) {
  const bool is_direct = tile.columns == vectors * lanes && product.out.column_stride == 1 &&
                         (!tile.addend || product.addend.column_stride == 1);
  float spilled[panel_rows * tile_columns];
  const float* addend = is_direct ? tile.addend : nullptr;
  float* out = is_direct ? tile.out : spilled;
  const int64_t addend_stride = product.addend.row_stride;
  const int64_t out_stride = is_direct ? product.out.row_stride : tile_columns;
  const int64_t rows = tile.rows;
#pragma GCC unroll 24
  for (int64_t index = 0; index < panel_rows * vectors; ++index) {
    const int64_t row = index / vectors;
    const int64_t column = index % vectors * lanes;
    const Floats sum = sums[row][index % vectors];
    if (row == rows) break;
    store(out + row * out_stride + column, addend ? sum + load(addend + row * addend_stride + column) : sum);
  }
  if (!is_direct) write_scattered(product, tile, spilled);
}

template <bool is_bfloat16, int64_t vectors>
[[gnu::noinline]] void multiply_tile(const PanelProduct& product, const Tile& tile) {
  const Word* left[panel_rows];
  for (int64_t row = 0; row < panel_rows; ++row)
    left[row] = tile.left + smaller(row, tile.rows - 1) * product.row_stride;
  const Word* right = tile.right;
  Floats sums[panel_rows][vectors] = {};
  int64_t offset = 0;
  const auto vector = [&](int64_t index) {
    return right + index / 2 * product.right_panel_stride + index % 2 * lanes;
  };
  const auto step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int64_t index = 0; index < panel_rows * vectors; ++index) {
      const Words word = read<Word>(left[index / vectors] + offset) + Words{};
      Floats& sum = sums[index / vectors][index % vectors];
      sum = multiply_add<is_bfloat16>(word, read<Words>(vector(index % vectors)), sum);
    }
    // A wide tile has no registers to spare for this, and gains little.
    for (int64_t index = 0; vectors <= 2 && index < vectors; index += cache_line_words / lanes) {
      __builtin_prefetch(vector(index) + prefetch_words * panel_columns);
    }
    offset += product.word_stride;
    right += product.right_word_stride;
  };
  int64_t word = 0;
  for (; word + cache_line_words <= product.words; word += cache_line_words) {
    for (int64_t run = 0; run < tile.runs; ++run)
      __builtin_prefetch(tile.prefetch + run * tile.run_stride + word, 0, 2);
      // Unrolling is no faster here, and makes GCC spill the accumulators.
#pragma GCC unroll 1
    for (int64_t within = 0; within < cache_line_words; ++within) step();
  }
  for (; word < product.words; ++word) step();
  write_tile(product, tile, sums);
}

template <bool is_bfloat16>
[[gnu::noinline]] void multiply_panels(const PanelProduct& product) {
  const int64_t tiles = (product.columns + tile_columns - 1) / tile_columns;
  const int64_t runs_per_tile = product.prefetches ? (panel_rows + tiles - 1) / tiles : 0;
  Tile tile{.left = product.left,
            .run_stride = product.word_stride == 1 ? product.row_stride : product.words};
  for (int64_t row = 0; row < product.rows; row += panel_rows, tile.left += product.panel_stride) {
    tile.rows = smaller(panel_rows, product.rows - row);
    for (int64_t index = 0, column = 0; column < product.columns; ++index, column += tile.columns) {
      const int64_t rest = product.columns - column;
      tile.right = product.right + column / panel_columns * product.right_panel_stride;
      tile.addend = product.addend.data ? element(product.addend, row, column) : nullptr;
      tile.out = element(product.out, row, column);
      tile.columns = smaller(rest > tile_columns - lanes ? tile_columns : panel_columns, rest);
      tile.prefetch = tile.left + product.panel_stride + index * runs_per_tile * tile.run_stride;
      tile.runs = smaller(runs_per_tile, panel_rows - index * runs_per_tile);
      for (int64_t line = 0; product.prefetches && line < panel_rows; ++line) {
        for (int64_t last = tile.columns - 1; last >= 0; last -= 2 * cache_line_words) {
          __builtin_prefetch(element(product.out, row + line, column + last), 1);
        }
      }
      if (tile.columns > panel_columns) {
        multiply_tile<is_bfloat16, tile_vectors>(product, tile);
      } else if (tile.columns > lanes) {
        multiply_tile<is_bfloat16, 2>(product, tile);
      } else {
        multiply_tile<is_bfloat16, 1>(product, tile);
      }
    }
  }
}

inline void multiply(const PanelProduct& product) {
  product.is_bfloat16 ? multiply_panels<true>(product) : multiply_panels<false>(product);
}

/// With few columns, a tile above would leave many lanes empty. So the vectors run along the inner dimension
/// instead, and each result is a dot product.
inline constexpr int64_t dot_columns = 3 * lanes / 4;
inline constexpr int64_t dot_tile_rows = 3;
inline constexpr int64_t dot_tile_columns = lanes / 2;

/// Such a product waits for memory. It is fastest if the left operand is prefetched in the order of its
/// addresses, this many words past the next tile.
inline constexpr int64_t dot_prefetch_words = 1024;

template <bool is_bfloat16, int64_t columns = dot_tile_columns>
[[gnu::noinline]] void dot_tile(const PanelProduct& product, int64_t first_row, int64_t first_column) {
  if constexpr (columns > 1) {
    if (product.columns - first_column <= columns / 2)
      return dot_tile<is_bfloat16, columns / 2>(product, first_row, first_column);
  }
  constexpr int64_t rows = dot_tile_rows;
  const Word* left[rows];
  const Word* right[columns];
  for (int64_t row = 0; row < rows; ++row) {
    left[row] = product.left + smaller(first_row + row, product.rows - 1) * product.row_stride;
  }
  for (int64_t column = 0; column < columns; ++column) {
    right[column] =
        product.right + smaller(first_column + column, product.columns - 1) * product.right_panel_stride;
  }
  const Word* ahead = left[0] + rows * product.row_stride + dot_prefetch_words;
  Floats sums[rows * columns] = {};
  for (int64_t word = 0; word < product.words; word += lanes) {
    Words values[rows];
#pragma GCC unroll 3
    for (int64_t row = 0; row < rows; ++row) {
      __builtin_prefetch(ahead + word * rows + row * lanes, 0, 2);
      values[row] = read<Words>(left[row] + word);
    }
#pragma GCC unroll 24
    for (int64_t index = 0; index < rows * columns; ++index) {
      const auto other = read<Words>(right[index / rows] + word);
      sums[index] = multiply_add<is_bfloat16>(values[index % rows], other, sums[index]);
    }
  }
#pragma GCC unroll 24
  for (int64_t index = 0; index < rows * columns; ++index) {
    const int64_t row = first_row + index % rows;
    const int64_t column = first_column + index / rows;
    if (row >= product.rows || column >= product.columns) continue;
    const float sum = sum_of_lanes(sums[index]);
    *element(product.out, row, column) =
        product.addend.data ? sum + *element(product.addend, row, column) : sum;
  }
}

inline void multiply_by_dots(const PanelProduct& product) {
  for (int64_t row = 0; row < product.rows; row += dot_tile_rows) {
    for (int64_t column = 0; column < product.columns; column += dot_tile_columns) {
      product.is_bfloat16 ? dot_tile<true>(product, row, column) : dot_tile<false>(product, row, column);
    }
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
