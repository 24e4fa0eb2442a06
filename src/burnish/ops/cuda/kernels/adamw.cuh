#pragma once

#include "burnish/ops/cuda/kernels/reduce.cuh"
#include "burnish/ops/cuda/kernels/row.cuh"

namespace burnish::ops::cuda {

__device__ __forceinline__ void run(const SumOfSquares& in) {
  float sum = 0;
  for (int64_t tile = blockIdx.x; tile * tile_size < in.size; tile += gridDim.x) {
    const auto values = row_of(in.values, 0, in.size).load(column_in_tile(tile));
    sum += (values[0] * values[0] + values[1] * values[1]) + (values[2] * values[2] + values[3] * values[3]);
  }
  sum = block_reduce<block_threads>(sum, Plus());
  if (threadIdx.x == 0) in.partials[blockIdx.x] = sum;
}

__device__ __forceinline__ void run(const AdamW& in) {
  const int64_t column = column_in_tile(blockIdx.x);
  const auto whole = [&](auto* vector) { return row_of(vector, 0, in.size); };
  const auto old_master = whole(in.master).load(column);
  const auto gradients = whole(in.gradient).load(column);
  const auto old_first = whole(in.first_moment).load(column);
  const auto old_second = whole(in.second_moment).load(column);

  float master[pack_size];
  float first[pack_size];
  float second[pack_size];
#pragma unroll
  for (int i = 0; i < pack_size; ++i) {
    const float gradient = gradients[i] * in.gradient_scale;
    first[i] = old_first[i] + in.one_minus_beta1 * (gradient - old_first[i]);
    second[i] = in.beta2 * old_second[i] + in.one_minus_beta2 * gradient * gradient;
    const float denominator = sqrtf(second[i]) / in.second_correction_root + in.epsilon;
    master[i] = old_master[i] * in.decay - in.step_size * (first[i] / denominator);
  }

  whole(in.master).store(column, [&](int i) { return master[i]; });
  whole(in.compute).store(column, [&](int i) { return master[i]; });
  whole(in.first_moment).store(column, [&](int i) { return first[i]; });
  whole(in.second_moment).store(column, [&](int i) { return second[i]; });
  whole(in.gradient).store(column, [](int) { return 0.0F; });
}

}  // namespace burnish::ops::cuda
