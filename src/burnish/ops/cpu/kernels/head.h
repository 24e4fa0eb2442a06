#pragma once

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// The statistics of softmax(logits / temperature) for one row.
struct Softmax {
  float top;        ///< The largest logit.
  float log_total;  ///< log Σ exp((logit - top) / temperature)
  float entropy;
};

/// An online softmax, which reads the row from memory once, a block at a time. Summing by blocks also loses
/// less precision on a long tail of tiny probabilities.
inline Softmax online_softmax(const float* logits, int64_t length, float temperature) {
  constexpr int64_t block = 1024;
  const float inverse_temperature = 1 / temperature;
  float top = -std::numeric_limits<float>::max();
  double total = 0;
  double moment = 0;  // Σ p * log(p), where p = exp((logit - top) / temperature).
  for (int64_t first = 0; first < length; first += block) {
    const int64_t size = smaller(block, length - first);
    if (const float higher = largest(logits + first, size); higher > top) {
      const double drop = (double{top} - higher) * inverse_temperature;
      const double rescale = __builtin_exp(drop);
      moment = (moment + total * drop) * rescale;
      total *= rescale;
      top = higher;
    }
    Floats moments{};
    total += sum_over(size, [&](int64_t index, auto count) {
      __builtin_prefetch(logits + first + block + index);
      const Floats log_prob = (load(logits + first + index, count) - top) * inverse_temperature;
      const Floats prob = exp(log_prob);
      moments += first_lanes(prob * log_prob, count);
      return prob;
    });
    moment += sum_of_lanes(moments);
  }
  const double log_total = __builtin_log(total);
  return {top, static_cast<float>(log_total), static_cast<float>(log_total - moment / total)};
}

[[gnu::flatten]] inline void score_logits(const HeadArguments& task, Range rows) {
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const float* logits = task.logits + row * task.vocabulary;
    const Softmax softmax = online_softmax(logits, task.vocabulary, task.temperature);
    const float target = logits[task.targets[row]];
    task.log_probs[row] = (target - softmax.top) / task.temperature - softmax.log_total;
    task.entropy[row] = softmax.entropy;
    task.is_argmax[row] = target >= softmax.top ? 1 : 0;
    task.log_sum_exp[row] = softmax.top / task.temperature + softmax.log_total;
  }
}

[[gnu::flatten]] inline void logit_gradients(const HeadArguments& task, Range rows) {
  const float inverse_temperature = 1 / task.temperature;
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const float* logits = task.logits + row * task.vocabulary;
    const Array out = task.grad_logits + row * task.vocabulary;
    const float grad_target = task.grad_log_prob[row] * inverse_temperature;
    const float grad_entropy = task.grad_entropy ? task.grad_entropy[row] * inverse_temperature : 0;
    const float constant = -grad_target - grad_entropy * task.entropy[row];
    const auto through_softmax = [=](Floats log_prob) {
      return exp(log_prob) * (constant - grad_entropy * log_prob);
    };

    // Logits are taken relative to the target's, because its log-probability is more precise than a large
    // log-sum-exp.
    const float target = logits[task.targets[row]];
    const float target_log_prob = task.log_probs[row];
    for_each_vector(task.vocabulary, [&](int64_t index, auto count) {
      store(out + index,
            through_softmax((load(logits + index, count) - target) * inverse_temperature + target_log_prob),
            count);
    });
    store(out + task.targets[row], through_softmax(splat(target_log_prob)) + grad_target, 1);
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
