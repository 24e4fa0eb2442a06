#pragma once

#include "burnish/ops/cuda/kernels/block_product.cuh"

namespace burnish::ops::cuda {

/// An expert's tiles start at this block. It leaves room for a partial tile of each earlier expert, so the
/// host can size the grid without knowing the groups.
__device__ __forceinline__ int64_t first_block_of(const int64_t* offsets, int expert) {
  return offsets[expert] / product_tile + expert;
}

/// `right_lines(expert, first_column)` gives this block's part of an expert's matrix.
template <typename T, typename RightLines>
__device__ __forceinline__ void multiply_for_expert(const GroupedMatmul<T>& in, RightLines right_lines) {
  int expert = 0;
  for (int end = in.experts; end - expert > 1;) {
    const int middle = (expert + end) / 2;
    (first_block_of(in.offsets, middle) <= blockIdx.x ? expert : end) = middle;
  }
  const int64_t first = in.offsets[expert] + (blockIdx.x - first_block_of(in.offsets, expert)) * product_tile;
  const int64_t rows = in.offsets[expert + 1] - first;
  if (rows <= 0) return;

  const int64_t* picks = in.picks + first;
  const int first_column = static_cast<int>(blockIdx.y) * product_tile;
  const auto left_row = [&](int row) {
    return row_of(in.left, static_cast<int>(picks[row]) / in.picks_per_row, in.inner);
  };
  multiply_in_block<T>(
      lines_of(rows, false, left_row), right_lines(expert, first_column), in.inner,
      [&](int row, int column, auto value) {
        const Row<T> out{in.out + picks[row] * in.columns + first_column, in.columns - first_column};
        write_pack(out, column, in.adds, value);
      });
}

template <typename T>
__device__ __forceinline__ void run(const GroupedMatmul<T>& in) {
  multiply_for_expert(in, [&](int expert, int first_column) {
    const T* matrix = in.right + expert * in.expert_stride + first_column * in.column_stride;
    const int columns = in.columns - first_column;
    const bool is_transposed = in.inner_stride != 1;
    const int64_t stride = is_transposed ? in.inner_stride : in.column_stride;
    const int size = is_transposed ? columns : in.inner;
    return lines_of(columns, is_transposed, [=](int row) {
      return Row<const T>{matrix + row * stride, size};
    });
  });
}

template <typename T>
__device__ __forceinline__ void run(const GroupedWeightGradient<T>& in) {
  const int64_t expert = blockIdx.z;
  const int64_t* picks = in.picks + in.offsets[expert];
  const auto count = static_cast<int>(in.offsets[expert + 1] - in.offsets[expert]);
  if (count == 0) return;

  const int64_t first_row = int64_t{blockIdx.x} * product_tile;
  const int64_t first_column = int64_t{blockIdx.y} * product_tile;
  const auto columns_of = [&](const T* matrix, int64_t width, int64_t first, int picks_per_row) {
    return lines_of(width - first, true, [=](int index) {
      return Row<const T>{matrix + static_cast<int>(picks[index]) / picks_per_row * width + first,
                          width - first};
    });
  };
  float* sum = in.sum + expert * in.expert_stride + first_row * in.row_stride + first_column;
  multiply_in_block<T>(columns_of(in.left, in.rows, first_row, in.picks_per_left_row),
                       columns_of(in.right, in.columns, first_column, in.picks_per_right_row), count,
                       [&](int row, int column, auto value) {
                         const Row<float> out{sum + row * in.row_stride, in.columns - first_column};
                         write_pack(out, column, /*adds=*/true, value);
                       });
}

}  // namespace burnish::ops::cuda
