#pragma once

#include "burnish/ops/cuda/kernels/row.cuh"

namespace burnish::ops::cuda {

struct ValueAndSlope {
  float value;
  float slope;
};

/// Returns x * sigmoid(inner) and its derivative, where `inner` is a function of x with derivative
/// `inner_slope`.
__device__ __forceinline__ ValueAndSlope self_gated(float x, float inner, float inner_slope) {
  const float gate = __fdividef(1.0F, 1.0F + __expf(-inner));
  return {x * gate, gate * (1.0F + x * (1.0F - gate) * inner_slope)};
}

__device__ __forceinline__ ValueAndSlope silu(float x) {
  return self_gated(x, x, 1.0F);
}

/// (1 + tanh(y)) / 2 is sigmoid(2y).
__device__ __forceinline__ ValueAndSlope gelu_tanh(float x) {
  constexpr float linear = 1.5957691216F;  // 2 * sqrt(2 / pi)
  constexpr float cubic = 0.044715F * linear;
  return self_gated(x, x * (linear + cubic * x * x), linear + 3.0F * cubic * x * x);
}

template <typename T>
__device__ __forceinline__ void run(const Activate<T>& in) {
  const int64_t token = blockIdx.x;
  const int64_t column = column_in_tile(blockIdx.y);
  const auto gradient = row_of(in.output_gradient, token, in.width).load(column);
  const Row<T> output = row_of(in.output, token, in.width);

  if (!in.is_gated) {
    const auto input = row_of(in.input, token, in.width).load(column);
    row_of(in.input_gradient, token, in.width).store(column, [&](int i) {
      return gradient[i] * gelu_tanh(input[i]).slope;
    });
    output.store(column, [&](int i) { return gelu_tanh(input[i]).value; });
    return;
  }

  const auto gate = row_of(in.input, 2 * token, in.width).load(column);
  const auto up = row_of(in.input, 2 * token + 1, in.width).load(column);
  ValueAndSlope activated[pack_size];
#pragma unroll
  for (int i = 0; i < pack_size; ++i) activated[i] = in.is_gelu ? gelu_tanh(gate[i]) : silu(gate[i]);
  row_of(in.input_gradient, 2 * token, in.width).store(column, [&](int i) {
    return gradient[i] * up[i] * activated[i].slope;
  });
  row_of(in.input_gradient, 2 * token + 1, in.width).store(column, [&](int i) {
    return gradient[i] * activated[i].value;
  });
  output.store(column, [&](int i) { return activated[i].value * up[i]; });
}

}  // namespace burnish::ops::cuda
