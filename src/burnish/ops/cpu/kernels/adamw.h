#pragma once

#include "burnish/ops/cpu/kernels/quantized.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

[[gnu::flatten]] inline float sum_of_squares(const float* values, Range range) {
  return sum_over(range.last - range.first, [&](int64_t index, auto count) {
    const Floats loaded = load(values + range.first + index, count);
    return loaded * loaded;
  });
}

/// Updates `length` weights from `start`, whose moments are in the two arrays.
inline void update_weights(const AdamArguments& task, int64_t start, int64_t length, float* first_moments,
                           float* second_moments) {
  const AdamFactors factors = task.factors;
  for_each_vector(length, [&](int64_t index, auto count) {
    const int64_t place = start + index;
    const Floats gradient = load(task.gradient + place, count) * factors.gradient_scale;
    Floats first = load(first_moments + index, count);
    first += (gradient - first) * factors.one_minus_beta1;
    const Floats second =
        load(second_moments + index, count) * factors.beta2 + factors.one_minus_beta2 * gradient * gradient;
    const Floats change =
        factors.step_size * first / (square_root(second) * factors.inverse_sqrt_correction + factors.epsilon);
    Floats weight = load(task.master + place, count) * factors.decay - change;
    if (task.master.is_bfloat16) {
      const Words counters = lane_indices(factors.first_element + place);
      weight = as<Floats>(rounded_at_random(as<Words>(weight), factors.rounding_key, counters));
    }
    store(task.gradient + place, Floats{}, count);
    store(first_moments + index, first, count);
    store(second_moments + index, second, count);
    store(task.master + place, weight, count);
    if (task.compute.data) store(task.compute + place, weight, count);
  });
}

[[gnu::flatten]] inline void adamw(const AdamArguments& arguments, Range blocks) {
  const AdamArguments task = arguments;
  const int64_t start = blocks.first * moment_block;
  const int64_t end = smaller(blocks.last * moment_block, task.size);
  if (!task.first.codes)
    return update_weights(task, start, end - start, task.first.values + start, task.second.values + start);
  for (int64_t place = start; place < end; place += moment_block) {
    const int64_t count = smaller<int64_t>(moment_block, end - place);
    float first[moment_block];
    float second[moment_block];
    decode_block(task.first, place, count, first);
    decode_block(task.second, place, count, second);
    update_weights(task, place, count, first, second);
    encode_block(task.first, place, count, first);
    encode_block(task.second, place, count, second);
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
