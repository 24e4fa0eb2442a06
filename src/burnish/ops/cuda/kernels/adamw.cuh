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

/// One thread's pack of a moment.
struct MomentPack {
  Moment moment;
  int64_t column;
  int64_t size;

  __device__ __forceinline__ Pack<float, pack_size> load() const {
    if (moment.codes == nullptr) return row_of(moment.values, 0, size).load(column);
    return pack_of<float>([&](int i) {
      return column + i < size ? moment.map[moment.codes[column + i]] * moment.scales[column / moment_block]
                               : 0.0F;
    });
  }

  /// The whole block must call it. A positive value gets a code of at least `least_positive_code`.
  __device__ __forceinline__ void store(const float (&values)[pack_size], int least_positive_code) const {
    if (moment.codes == nullptr)
      return row_of(moment.values, 0, size).store(column, [&](int i) { return values[i]; });
    static_assert(moment_block == 2 * warp_lanes * pack_size && block_threads == 256);
    struct Tables {
      float largest[block_warps];
      float bounds[256];
    };
    auto& tables = shared<Tables>();
    const float own =
        fmaxf(fmaxf(fabsf(values[0]), fabsf(values[1])), fmaxf(fabsf(values[2]), fabsf(values[3])));
    const float of_warp = warp_reduce(own, Max());
    const unsigned warp = threadIdx.x / warp_lanes;
    if (threadIdx.x % warp_lanes == 0) tables.largest[warp] = of_warp;
    if (threadIdx.x > 0)
      tables.bounds[threadIdx.x] = (moment.map[threadIdx.x - 1] + moment.map[threadIdx.x]) / 2;
    __syncthreads();
    const float scale = fmaxf(of_warp, tables.largest[warp ^ 1]);
    if (column < size && column % moment_block == 0) moment.scales[column / moment_block] = scale;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      const float share = values[i] * (1 / fmaxf(scale, 1e-38F));
      int code = 0;
      for (int step = 128; step > 0; step /= 2) code += share > tables.bounds[code + step] ? step : 0;
      if (column + i < size) moment.codes[column + i] = max(code, share > 0 ? least_positive_code : 0);
    }
    __syncthreads();
  }
};

__device__ __forceinline__ void run(const AdamW& in) {
  const AdamFactors& factors = in.factors;
  const int64_t column = column_in_tile(blockIdx.x);
  const auto whole = [&](auto* vector) { return row_of(vector, 0, in.size); };
  const bool rounds_at_random = in.master == nullptr;
  const auto old_master = whole(in.master).load(column);
  const auto old_compute = whole(rounds_at_random ? in.compute : nullptr).load(column);
  const auto gradients = whole(in.gradient).load(column);
  const MomentPack first_moment{in.first, column, in.size};
  const MomentPack second_moment{in.second, column, in.size};
  const auto old_first = first_moment.load();
  const auto old_second = second_moment.load();

  float weights[pack_size];
  float first[pack_size];
  float second[pack_size];
#pragma unroll
  for (int i = 0; i < pack_size; ++i) {
    const float gradient = gradients[i] * factors.gradient_scale;
    first[i] = old_first[i] + factors.one_minus_beta1 * (gradient - old_first[i]);
    second[i] = factors.beta2 * old_second[i] + factors.one_minus_beta2 * gradient * gradient;
    const float denominator = sqrtf(second[i]) * factors.inverse_sqrt_correction + factors.epsilon;
    weights[i] = (rounds_at_random ? old_compute[i] : old_master[i]) * factors.decay -
                 factors.step_size * (first[i] / denominator);
    if (rounds_at_random) {
      const auto counter = static_cast<uint32_t>(factors.first_element + column + i);
      weights[i] =
          __uint_as_float(rounded_at_random(__float_as_uint(weights[i]), factors.rounding_key, counter));
    }
  }

  whole(in.master).store(column, [&](int i) { return weights[i]; });
  whole(in.compute).store(column, [&](int i) { return weights[i]; });
  first_moment.store(first, /*least_positive_code=*/0);
  second_moment.store(second, /*least_positive_code=*/1);
  whole(in.gradient).store(column, [](int) { return 0.0F; });
}

}  // namespace burnish::ops::cuda
