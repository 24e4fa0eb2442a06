#pragma once

// The inner loops of a matrix product. A tile of 6 rows by 2 vectors stays in registers, while each word of
// the left panel is broadcast against two vectors of the right one.

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

inline constexpr int64_t panel_columns = 2 * lanes;
inline constexpr int64_t cache_line_words = 16;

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

/// Where a tile lies in its product.
struct Tile {
  int64_t row, column, rows, columns;
};

/// Memory that a tile asks for while it works: its share of the next left panel, as runs of `words` words.
struct Lookahead {
  const Word* start;
  int64_t runs, stride;
};

/// For tiles at an edge, and for a transposed `out`.
inline void write_scattered(const PanelProduct& product, Tile tile, const float* sums) {
  const FloatMatrix addend = product.addend;
  const FloatMatrix out = product.out;
  for (int64_t column = 0; column < tile.columns; ++column) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float base = addend.data ? *element(addend, tile.row + row, tile.column + column) : 0;
      *element(out, tile.row + row, tile.column + column) = base + sums[row * panel_columns + column];
    }
  }
}

template <int64_t vectors>
void write_tile(const PanelProduct& product, Tile tile, const Floats (&sums)[panel_rows][vectors]) {
  const FloatMatrix addend = product.addend;
  const FloatMatrix out = product.out;
  const bool is_direct = tile.rows == panel_rows && tile.columns == vectors * lanes &&
                         out.column_stride == 1 && (!addend.data || addend.column_stride == 1);
  float spilled[panel_rows * panel_columns];
#pragma GCC unroll 12
  for (int64_t index = 0; index < panel_rows * vectors; ++index) {
    const int64_t row = index / vectors;
    const int64_t column = index % vectors * lanes;
    Floats sum = sums[row][index % vectors];
    if (is_direct && addend.data) sum += load(element(addend, tile.row + row, tile.column) + column);
    store((is_direct ? element(out, tile.row + row, tile.column) : spilled + row * panel_columns) + column,
          sum);
  }
  if (!is_direct) write_scattered(product, tile, spilled);
}

template <bool is_bfloat16, int64_t vectors>
[[gnu::noinline]] void multiply_tile(const PanelProduct& product, Tile tile, const Word* panel,
                                     Lookahead ahead) {
  const Word* left[panel_rows];
  for (int64_t row = 0; row < panel_rows; ++row) {
    left[row] = panel + smaller(row, tile.rows - 1) * product.row_stride;
    __builtin_prefetch(element(product.out, tile.row + row, tile.column), 1);
    __builtin_prefetch(element(product.out, tile.row + row, tile.column + tile.columns - 1), 1);
  }
  const Word* right = product.right + tile.column * product.words;
  Floats sums[panel_rows][vectors] = {};
  int64_t offset = 0;
  for (int64_t first = 0; first < product.words; first += cache_line_words) {
    for (int64_t run = 0; run < ahead.runs; ++run)
      __builtin_prefetch(ahead.start + run * ahead.stride + first);
    const Word* const end = right + smaller(cache_line_words, product.words - first) * panel_columns;
    do {
#pragma GCC unroll 12
      for (int64_t index = 0; index < panel_rows * vectors; ++index) {
        const Words word = read<Word>(left[index / vectors] + offset) + Words{};
        Floats& sum = sums[index / vectors][index % vectors];
        sum = multiply_add<is_bfloat16>(word, read<Words>(right + index % vectors * lanes), sum);
      }
      offset += product.word_stride;
      right += panel_columns;
    } while (right != end);
  }
  write_tile(product, tile, sums);
}

template <bool is_bfloat16>
void multiply_panels(const PanelProduct& product) {
  const int64_t tiles = (product.columns + panel_columns - 1) / panel_columns;
  const int64_t share = (panel_rows + tiles - 1) / tiles;
  const int64_t run_stride = product.word_stride == 1 ? product.row_stride : product.words;
  const Word* panel = product.left;
  for (int64_t row = 0; row < product.rows; row += panel_rows, panel += product.panel_stride) {
    for (int64_t column = 0, run = 0; column < product.columns; column += panel_columns, run += share) {
      const Tile tile{row, column, smaller(panel_rows, product.rows - row),
                      smaller(panel_columns, product.columns - column)};
      const Lookahead ahead{panel + product.panel_stride + run * run_stride, smaller(share, panel_rows - run),
                            run_stride};
      if (tile.columns > lanes) {
        multiply_tile<is_bfloat16, 2>(product, tile, panel, ahead);
      } else {
        multiply_tile<is_bfloat16, 1>(product, tile, panel, ahead);
      }
    }
  }
}

inline void multiply(const PanelProduct& product) {
  product.is_bfloat16 ? multiply_panels<true>(product) : multiply_panels<false>(product);
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
