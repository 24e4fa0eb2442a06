#pragma once

// A matrix product by one block, on the tensor cores. Both operands pass through shared memory, and each
// step's loads from global memory are in flight during the previous step's products.

#include <utility>

#include "burnish/ops/cuda/kernels/tile_product.cuh"

namespace burnish::ops::cuda {

/// How far one step goes along the inner dimension.
inline constexpr int product_depth = 32;
inline constexpr int depth_packs = product_depth / pack_size;

/// Each operand's lines: the rows of the left one and the columns of the right one. The padding keeps
/// bfloat16's loads in different banks.
template <typename T>
struct ProductTiles {
  Pack<T, pack_size> packs[2][product_tile][is_float<T> ? depth_packs : depth_packs + 4];
};

/// An operand with at most `product_tile` lines. `row(index)` returns a `Row`: a line, or if `is_transposed`
/// all the lines at one index of the inner dimension.
template <typename RowAt>
struct Lines {
  int count;
  bool is_transposed;
  RowAt row;
};

template <typename RowAt>
__device__ __forceinline__ Lines<RowAt> lines_of(int64_t count, bool is_transposed, RowAt row) {
  return {static_cast<int>(count < product_tile ? count : product_tile), is_transposed, row};
}

/// One thread's part of an operand in one step: 4 lines by 4 inner indices.
template <typename RowAt>
class StagedSquare {
 public:
  __device__ __forceinline__ explicit StagedSquare(const Lines<RowAt>& lines)
      : lines_(lines),
        line_(static_cast<int>(threadIdx.x) / depth_packs * pack_size),
        pack_(static_cast<int>(threadIdx.x) % depth_packs) {}

  __device__ __forceinline__ void load(int first, int inner) {
    const int start = first + pack_ * pack_size;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      const int row = (lines_.is_transposed ? start : line_) + i;
      const bool exists = row < (lines_.is_transposed ? inner : lines_.count);
      loaded_[i] = exists ? lines_.row(row).load(lines_.is_transposed ? line_ : start) : Loaded{};
    }
  }

  template <typename T, int padded>
  __device__ __forceinline__ void store(Pack<T, pack_size> (&tile)[product_tile][padded]) const {
#pragma unroll
    for (int line = 0; line < pack_size; ++line) {
      tile[line_ + line][pack_] =
          pack_of<T>([&](int i) { return lines_.is_transposed ? loaded_[i][line] : loaded_[line][i]; });
    }
  }

 private:
  static_assert(block_threads * pack_size * pack_size == product_tile * product_depth);
  using Loaded = decltype(std::declval<RowAt>()(0).load(0));

  Lines<RowAt> lines_;
  int line_;
  int pack_;
  Loaded loaded_[pack_size];
};

/// Multiplies in the precision of `T`, and calls `write(row, column, value)` for each pack of the result,
/// whose elements are value(0) to value(3). A pack may reach past the last column. The whole block must call
/// it.
template <typename T, typename LeftRow, typename RightRow, typename Write>
__device__ __forceinline__ void multiply_in_block(const Lines<LeftRow>& left, const Lines<RightRow>& right,
                                                  int inner, Write write) {
  // The warps form two rows and four columns. Their rows interleave, so that all have work if there are few.
  constexpr int row_tiles = 4;
  constexpr int column_tiles = 2;
  const int warp = static_cast<int>(threadIdx.x) / warp_lanes;
  const int line = static_cast<int>(threadIdx.x) % warp_lanes / 4;
  const int quarter = static_cast<int>(threadIdx.x) % 4;
  const auto first_row = [&](int tile) { return (2 * tile + warp / 4) * 16; };
  const auto first_column = [&](int tile) { return (4 * tile + warp % 4) * 16; };

  auto& tiles = shared<ProductTiles<T>>().packs;
  StagedSquare<LeftRow> left_square(left);
  StagedSquare<RightRow> right_square(right);
  left_square.load(0, inner);
  right_square.load(0, inner);
  float sums[row_tiles][column_tiles][2][4] = {};
  for (int first = 0; first < inner; first += product_depth) {
    left_square.store(tiles[0]);
    right_square.store(tiles[1]);
    __syncthreads();
    left_square.load(first + product_depth, inner);
    right_square.load(first + product_depth, inner);
#pragma unroll
    for (int pack = 0; pack < depth_packs; pack += 4) {
      const auto operand = [&](int side, int index) {
        const Pack<T, pack_size> values = tiles[side][index][pack + quarter];
        return Operand<T>::of([&](int i) { return values[i]; });
      };
#pragma unroll
      for (int across = 0; across < column_tiles; ++across) {
        if (first_column(across) >= right.count || first + pack * pack_size >= inner) continue;
        // One product takes the first two columns of each pack and one the last two, so a lane gets whole
        // packs.
        const int column = first_column(across) + line / 2 * pack_size + line % 2;
        const Operand<T> columns[2] = {operand(1, column), operand(1, column + 2)};
#pragma unroll
        for (int down = 0; down < row_tiles; ++down) {
          if (first_row(down) >= left.count) continue;
          const Operand<T> upper = operand(0, first_row(down) + line);
          const Operand<T> lower = operand(0, first_row(down) + line + 8);
          multiply_tiles(sums[down][across][0], upper, lower, columns[0]);
          multiply_tiles(sums[down][across][1], upper, lower, columns[1]);
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int index = 0; index < row_tiles * column_tiles * 2; ++index) {
    const int down = index / 2 / column_tiles;
    const int across = index / 2 % column_tiles;
    const int row = first_row(down) + line + index % 2 * 8;
    const int column = first_column(across) + quarter * pack_size;
    if (row < left.count && column < right.count)
      write(row, column, [&](int i) { return sums[down][across][i / 2][index % 2 * 2 + i % 2]; });
  }
}

/// Writes a pack of a product's result, or adds it.
template <typename T, typename Value>
__device__ __forceinline__ void write_pack(const Row<T>& out, int column, bool adds, Value value) {
  const Pack<T, pack_size> before = adds ? out.load(column) : Pack<T, pack_size>{};
  out.store(column, [&](int i) { return before[i] + value(i); });
}

}  // namespace burnish::ops::cuda
