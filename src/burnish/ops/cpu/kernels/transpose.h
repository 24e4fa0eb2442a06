#pragma once

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

using Quad = float __attribute__((vector_size(16)));

template <int first>
Quad interleave(Quad left, Quad right) {
  return Quad{left[first], right[first], left[first + 1], right[first + 1]};
}

/// Transposes 4 by 4 words. Strides are in bytes.
inline void transpose_quads(const void* source, int64_t source_stride, void* target, int64_t target_stride) {
  Quad rows[4];
  for (int row = 0; row < 4; ++row)
    rows[row] = read<Quad>(static_cast<const char*>(source) + row * source_stride);
  const Quad low[2] = {interleave<0>(rows[0], rows[2]), interleave<0>(rows[1], rows[3])};
  const Quad high[2] = {interleave<2>(rows[0], rows[2]), interleave<2>(rows[1], rows[3])};
  const Quad columns[4] = {interleave<0>(low[0], low[1]), interleave<2>(low[0], low[1]),
                           interleave<0>(high[0], high[1]), interleave<2>(high[0], high[1])};
  for (int row = 0; row < 4; ++row)
    std::memcpy(static_cast<char*>(target) + row * target_stride, &columns[row], sizeof(Quad));
}

/// target [columns, rows] = source [rows, columns] transposed. Strides are in floats.
[[gnu::noinline]] inline void transpose(const float* source, int64_t source_stride, int64_t rows,
                                        int64_t columns, float* target, int64_t target_stride) {
  const int64_t even_rows = rows / 4 * 4;
  const int64_t even_columns = columns / 4 * 4;
  for (int64_t row = 0; row < even_rows; row += 4) {
    for (int64_t column = 0; column < even_columns; column += 4) {
      transpose_quads(source + row * source_stride + column, 4 * source_stride,
                      target + column * target_stride + row, 4 * target_stride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < even_rows ? even_columns : 0; column < columns; ++column) {
      target[column * target_stride + row] = source[row * source_stride + column];
    }
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
