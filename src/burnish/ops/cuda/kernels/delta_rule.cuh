#pragma once

#include "burnish/ops/cuda/kernels/block_product.cuh"
#include "burnish/ops/cuda/kernels/reduce.cuh"
#include "burnish/ops/delta_chunks.h"

namespace burnish::ops::cuda {

/// A block as the team of a `DeltaTask`. Its products round their operands to `T`.
template <typename T>
struct OneBlock {
  template <typename Function>
  __device__ __forceinline__ static void each(int count, Function function) {
    for (int index = static_cast<int>(threadIdx.x); index < count; index += block_threads) function(index);
    __syncthreads();
  }

  template <typename Function>
  __device__ __forceinline__ static void each(int rows, int columns, Function function) {
    for (int row = warp(); row < rows; row += block_warps) {
      for (int column = lane(); column < columns; column += warp_lanes) function(row, column);
    }
    __syncthreads();
  }

  template <typename Term, typename Function>
  __device__ __forceinline__ static void sum_rows(int rows, int columns, Term term, Function function) {
    for (int row = warp(); row < rows; row += block_warps) {
      float sum = 0;
      for (int column = lane(); column < columns; column += warp_lanes) sum += term(row, column);
      sum = warp_reduce(sum, Plus());
      if (lane() == 0) function(row, sum);
    }
    __syncthreads();
  }

  __device__ __noinline__ static void multiply(ScratchMatrix out, ScratchMatrix left, ScratchMatrix right,
                                               bool adds) {
    static_assert(max_delta_dim <= product_tile);
    const auto rows_of = [](ScratchMatrix matrix) {
      return [=](int row) { return Row<float>{matrix[row], matrix.columns}; };
    };
    multiply_in_block<T>(lines_of(out.rows, left.is_transposed, rows_of(left)),
                         lines_of(out.columns, !right.is_transposed, rows_of(right)),
                         left.is_transposed ? left.rows : left.columns, [&](int row, int column, auto value) {
                           write_pack(rows_of(out)(row), column, adds, value);
                         });
    __syncthreads();
  }

  /// Forward substitution. Each of the first threads keeps one column of the inverse in its registers.
  __device__ __noinline__ static void invert(ScratchMatrix matrix) {
    auto& copy = shared<float[delta_chunk_tokens][delta_chunk_tokens]>();
    each(matrix.rows, matrix.columns, [&](int i, int j) { copy[i][j] = matrix[i][j]; });
    each(matrix.columns, [&](int own) {
      float column[delta_chunk_tokens];
#pragma unroll
      for (int row = 0; row < delta_chunk_tokens; ++row) {
        if (row >= matrix.rows) break;
        column[row] = row == own ? 1 : 0;
#pragma unroll
        for (int earlier = 0; earlier < row; ++earlier) column[row] -= copy[row][earlier] * column[earlier];
        matrix[row][own] = column[row];
      }
    });
  }

  __device__ __forceinline__ static float read(float element) {
    return element;
  }
  template <typename Narrow>
  __device__ __forceinline__ static float read(Narrow element) {
    return element_of<Narrow>(element.bits, 0);
  }
  __device__ __forceinline__ static void write(float& element, float value) {
    element = value;
  }
  template <typename Narrow>
  __device__ __forceinline__ static void write(Narrow& element, float value) {
    element.bits = static_cast<uint16_t>(pair_of<Narrow>(value, 0.0F));
  }

  __device__ __forceinline__ static int warp() {
    return static_cast<int>(threadIdx.x) / warp_lanes;
  }
  __device__ __forceinline__ static int lane() {
    return static_cast<int>(threadIdx.x) % warp_lanes;
  }
};

template <typename T>
__device__ __forceinline__ void run(const DeltaChunks<T>& in) {
  // The states and their gradients need more range than float16 has.
  using Precision = std::conditional_t<is_half<T>, float, T>;
  for (int64_t task = blockIdx.x; task < in.tasks; task += gridDim.x)
    DeltaTask<OneBlock<Precision>, T>({}, in, task, in.scratch + blockIdx.x * delta_scratch_floats).run();
}

/// A lane has four columns of the state and a warp has every eighth row, so the state is read once, into
/// registers, and written once.
template <typename T>
__device__ __forceinline__ void run(const DeltaStep<T>& in) {
  static_assert(max_delta_dim == warp_lanes * pack_size);
  constexpr int own_rows = max_delta_dim / block_warps;
  struct Shared {
    float heads[2][max_delta_dim];  ///< The query and the key.
    float sums[2][block_warps][max_delta_dim];
  };
  Shared& common = shared<Shared>();
  const DeltaShape shape = in.shape;
  const int warp = OneBlock<T>::warp();
  const int column = OneBlock<T>::lane() * pack_size;
  const int64_t row = blockIdx.x;
  const int64_t head = blockIdx.y;
  const int64_t task = row * shape.value_heads + head;
  const int64_t key_width = shape.key_heads * shape.key_dim;
  const T* token = in.qkv + row * (2 * key_width + shape.value_heads * shape.value_dim);

  float* state = in.states + (in.slots[row] * shape.value_heads + head) * shape.key_dim * shape.value_dim;
  const auto state_row = [&](int own) {
    const int line = own * block_warps + warp;
    return row_of(line < shape.key_dim ? state : nullptr, line, shape.value_dim);
  };
  Pack<float, pack_size> lines[own_rows];
#pragma unroll
  for (int own = 0; own < own_rows; ++own) lines[own] = state_row(own).load(column);

  if (warp < 2) {
    const auto raw =
        row_of(token + warp * key_width, head / (shape.value_heads / shape.key_heads), shape.key_dim)
            .load(column);
    const float squares =
        warp_reduce(raw[0] * raw[0] + raw[1] * raw[1] + raw[2] * raw[2] + raw[3] * raw[3], Plus());
    const float scale =
        rsqrtf((squares + l2_norm_epsilon) * static_cast<float>(warp == 0 ? shape.key_dim : 1));
    for (int i = 0; i < pack_size; ++i) common.heads[warp][column + i] = raw[i] * scale;
  }
  __syncthreads();

  // Multiplies the state's transpose by the query or the key.
  const auto read_state = [&](int which, float(&result)[pack_size]) {
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      float sum = 0;
#pragma unroll
      for (int own = 0; own < own_rows; ++own)
        sum += common.heads[which][own * block_warps + warp] * lines[own][i];
      common.sums[which][warp][column + i] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      result[i] = 0;
      for (int other = 0; other < block_warps; ++other) result[i] += common.sums[which][other][column + i];
    }
  };
  const float decay = __expf(in.log_decay[task]);
  const auto value = row_of(token + 2 * key_width, head, shape.value_dim).load(column);
  float read[pack_size];
  read_state(1, read);
#pragma unroll
  for (int own = 0; own < own_rows; ++own) {
    const float key = in.beta[task] * common.heads[1][own * block_warps + warp];
    lines[own] =
        pack_of<float>([&](int i) { return decay * lines[own][i] + key * (value[i] - decay * read[i]); });
    state_row(own).store(column, [&](int i) { return lines[own][i]; });
  }
  read_state(0, read);
  if (warp == 0) row_of(in.output, task, shape.value_dim).store(column, [&](int i) { return read[i]; });
}

}  // namespace burnish::ops::cuda
