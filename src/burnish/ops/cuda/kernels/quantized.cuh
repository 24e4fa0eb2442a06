#pragma once

#include "burnish/ops/cuda/kernels/grouped_matmul.cuh"

namespace burnish::ops::cuda {

/// The `size` weights of a row from `first_column`, which load like a `Row`. A pack must not straddle a run.
template <typename T>
struct DecodedRow {
  QuantizedRow row;
  int first_column;
  int size;

  template <int count = pack_size>
  __device__ __forceinline__ Pack<T, count> load(int column) const {
    if (column >= size) return {};
    const CodeRun run = row.at(first_column + column);
    if (run.table == nullptr) {
      const auto codes = *reinterpret_cast<const Pack<float, count / 4>*>(run.codes);
      return pack_of<T, count>([&](int i) {
        return __uint_as_float(fp8_bits(codes.words[i / 4] >> (i % 4 * 8))) * fp8_exponent_gap * run.scale;
      });
    }
    using Codes = std::conditional_t<count == decoded_run, uint64_t, uint16_t>;
    static_assert(sizeof(Codes) * 2 == count);
    const Codes codes = *reinterpret_cast<const Codes*>(run.codes);
    return pack_of<T, count>([&](int i) { return run.table[codes >> ((i ^ 1) * 4) & 15] * run.scale; });
  }
};

template <typename T>
__device__ __forceinline__ void run(const Dequantize<T>& in) {
  const int columns = in.matrix.layout.columns;
  const auto column = static_cast<int>(column_in_tile(blockIdx.y));
  const Pack<T, pack_size> pack =
      DecodedRow<T>{in.matrix[static_cast<int>(blockIdx.x)], 0, columns}.load(column);
  row_of(in.out, blockIdx.x, columns).store(column, [&](int i) { return pack[i]; });
}

/// The weights are the left operand of the tensor cores' product, and the tokens its columns. The warps share
/// the inner dimension, so that even a narrow matrix gives every SM a block.
template <typename T>
__device__ __forceinline__ void run(const QuantizedLinear<T>& in) {
  static_assert(quantized_tile_outputs == 16);
  constexpr int token_tiles = quantized_tile_tokens / 8;
  const int warp = static_cast<int>(threadIdx.x) / warp_lanes;
  const int line = static_cast<int>(threadIdx.x) % warp_lanes / 4;
  const int quarter = static_cast<int>(threadIdx.x) % 4;
  const int first_output = static_cast<int>(blockIdx.x) * quantized_tile_outputs;
  const int first_token = static_cast<int>(blockIdx.y) * quantized_tile_tokens;
  const int inputs = in.weight.layout.columns;
  const auto weights_of = [&](int output) {
    return DecodedRow<T>{in.weight[min(output, in.outputs - 1)], 0, inputs};
  };
  const DecodedRow<T> rows[2] = {weights_of(first_output + line), weights_of(first_output + line + 8)};

  float sums[token_tiles][4] = {};
  for (int first = warp * 4 * decoded_run; first < inputs; first += block_warps * 4 * decoded_run) {
    const int column = first + quarter * decoded_run;
    const Pack<T, decoded_run> upper = rows[0].template load<decoded_run>(column);
    const Pack<T, decoded_run> lower = rows[1].template load<decoded_run>(column);
#pragma unroll
    for (int tile = 0; tile < token_tiles; ++tile) {
      if (first_token + 8 * tile >= in.tokens) continue;
      const int token = min(first_token + 8 * tile + line, in.tokens - 1);
      const Pack<T, decoded_run> input = row_of(in.input, token, inputs).template load<decoded_run>(column);
#pragma unroll
      for (int step = 0; step < decoded_run; step += 4) {
        const auto operand = [&](const Pack<T, decoded_run>& pack) {
          return Operand<T>::of([&](int i) { return pack[step + i]; });
        };
        multiply_tiles(sums[tile], operand(upper), operand(lower), operand(input));
      }
    }
  }

  auto& of_warp = shared<float[block_warps][quantized_tile_tokens][quantized_tile_outputs]>();
#pragma unroll
  for (int index = 0; index < token_tiles * 4; ++index)
    of_warp[warp][index / 4 * 8 + 2 * quarter + index % 2][line + index % 4 / 2 * 8] =
        sums[index / 4][index % 4];
  __syncthreads();

  static_assert(quantized_tile_tokens * quantized_tile_outputs == tile_size);
  const int token = static_cast<int>(threadIdx.x) / 4;
  if (first_token + token >= in.tokens) return;
  const int output = first_output + quarter * pack_size;
  const Pack<T, pack_size> bias = row_of(in.bias, 0, in.outputs).load(output);
  Row<T>{in.out + (first_token + token) * in.out_stride, in.outputs}.store(output, [&](int i) {
    float total = bias[i];
    for (const auto& partial : of_warp) total += partial[token][quarter * pack_size + i];
    return total;
  });
}

template <typename T>
__device__ __forceinline__ void run(const QuantizedGroupedMatmul<T>& in) {
  const GroupedMatmul<T>& product = in.product;
  multiply_for_expert(product, [&](int expert, int first_column) {
    const int columns = product.columns - first_column;
    const int first_row = in.is_transposed ? expert * product.columns + first_column : expert * product.inner;
    const int start = in.is_transposed ? 0 : first_column;
    const int size = in.is_transposed ? product.inner : columns;
    return lines_of(columns, !in.is_transposed, [&in, first_row, start, size](int row) {
      return DecodedRow<T>{in.weights[first_row + row], start, size};
    });
  });
}

}  // namespace burnish::ops::cuda
