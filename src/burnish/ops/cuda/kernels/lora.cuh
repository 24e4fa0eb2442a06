#pragma once

#include "burnish/ops/cuda/kernels/reduce.cuh"
#include "burnish/ops/cuda/kernels/tile_product.cuh"

namespace burnish::ops::cuda {

/// Each warp computes 16 tokens by 16 columns on the tensor cores, as two products of 8 columns. The first
/// takes the first two columns of each pack and the second takes the last two, so a lane receives whole
/// packs.
template <typename T>
__device__ __forceinline__ void run(const LoraExpand<T>& in) {
  static_assert(lora_tile_tokens == 16 && lora_tile_columns == 16 * block_threads / warp_lanes);
  const LoraSlice slice = in.slices[blockIdx.z];
  const int64_t first_column =
      int64_t{blockIdx.y} * lora_tile_columns + int64_t{threadIdx.x} / warp_lanes * 16;
  if (first_column >= slice.columns) return;

  const int line = static_cast<int>(threadIdx.x) % warp_lanes / 4;
  const int quarter = static_cast<int>(threadIdx.x) % 4;
  Row<const T> low_rank[2];
  Row<const T> up[2];
  Row<T> out[2];
  Pack<T, pack_size> base[2];
  const int64_t out_column = first_column + int64_t{quarter} * pack_size;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int64_t token = int64_t{blockIdx.x} * lora_tile_tokens + (line + 8 * i);
    const int64_t column = first_column + (line / 2 * pack_size + 2 * i + line % 2);
    const bool has_token = token < in.tokens;
    low_rank[i] = row_of(has_token ? in.low_rank : nullptr, token * gridDim.z + blockIdx.z, in.rank);
    up[i] = row_of(column < slice.columns ? in.up : nullptr, slice.first_row + column, in.rank);
    out[i] = row_of(has_token ? in.out + token * in.width + slice.first_column : nullptr, 0, slice.columns);
    base[i] = out[i].load(out_column);
  }

  float sums[2][4] = {};
  for (int64_t inner = 0; inner < in.rank; inner += 16) {
    const int64_t start = inner + int64_t{quarter} * pack_size;
    const Pack<T, pack_size> packs[4] = {low_rank[0].load(start), low_rank[1].load(start), up[0].load(start),
                                         up[1].load(start)};
    const auto operand = [&](int index) { return Operand<T>::of([&](int i) { return packs[index][i]; }); };
    multiply_tiles(sums[0], operand(0), operand(1), operand(2));
    multiply_tiles(sums[1], operand(0), operand(1), operand(3));
  }

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    out[row].store(out_column, [&](int i) { return base[row][i] + in.scale * sums[i / 2][2 * row + i % 2]; });
  }
}

}  // namespace burnish::ops::cuda
