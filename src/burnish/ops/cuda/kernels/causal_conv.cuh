#pragma once

#include "burnish/ops/cuda/kernels/activation.cuh"

namespace burnish::ops::cuda {

template <typename T>
__device__ __forceinline__ void run(const CausalConv<T>& in) {
  const int64_t column = column_in_tile(blockIdx.y);
  Pack<float, pack_size> weights[max_conv_taps];
  float totals[max_conv_taps][pack_size] = {};
#pragma unroll
  for (int tap = 0; tap < max_conv_taps; ++tap)
    weights[tap] = row_of(tap < in.taps ? in.weight : nullptr, tap, in.channels).load(column);

  for (int64_t token = blockIdx.x; token < in.tokens; token += gridDim.x) {
    Pack<T, pack_size> inputs[max_conv_taps];
    float sums[pack_size] = {};
#pragma unroll
    for (int tap = 0; tap < max_conv_taps; ++tap) {
      const int64_t source = tap < in.taps ? in.sources[token * in.taps + tap] : -1;
      inputs[tap] = row_of(source < 0 ? nullptr : in.input + source * in.width, 0, in.channels).load(column);
#pragma unroll
      for (int i = 0; i < pack_size; ++i) sums[i] += inputs[tap][i] * weights[tap][i];
    }
    const Row<T> output = row_of(in.output, token, in.channels);
    if (in.weight_partials == nullptr) {
      output.store(column, [&](int i) { return silu(sums[i]).value; });
      continue;
    }
    const auto gradient = output.load(column);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      sums[i] = gradient[i] * silu(sums[i]).slope;
#pragma unroll
      for (int tap = 0; tap < max_conv_taps; ++tap) totals[tap][i] += sums[i] * inputs[tap][i];
    }
    output.store(column, [&](int i) { return sums[i]; });
  }

#pragma unroll
  for (int tap = 0; tap < max_conv_taps; ++tap) {
    row_of(tap < in.taps ? in.weight_partials : nullptr, int64_t{blockIdx.x} * in.taps + tap, in.channels)
        .store(column, [&](int i) { return totals[tap][i]; });
  }
}

template <typename T>
__device__ __forceinline__ void run(const ConvInputGradient<T>& in) {
  const int64_t token = blockIdx.x;
  const int64_t column = column_in_tile(blockIdx.y);
  float sums[pack_size] = {};
  for (int64_t reader = in.reader_starts[token]; reader < in.reader_starts[token + 1]; ++reader) {
    const auto element = static_cast<int>(in.readers[reader]);
    const auto gradient = row_of(in.gradient, element / in.taps, in.channels).load(column);
    const auto weight = row_of(in.weight, element % in.taps, in.channels).load(column);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) sums[i] += gradient[i] * weight[i];
  }
  Row<T>{in.input_gradient + token * in.width, in.channels}.store(column, [&](int i) { return sums[i]; });
}

}  // namespace burnish::ops::cuda
