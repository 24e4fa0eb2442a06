#pragma once

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// The softmax of a row of logits over a temperature.
struct Softmax {
  float top;        ///< The largest logit.
  float log_total;  ///< log Σ exp((logit - top) / temperature)
  float entropy;
};

/// Reads the row from memory once, a block at a time. Short sums also lose less of a long tail of tiny
/// shares.
inline Softmax summarise(const float* logits, int64_t length, float temperature) {
  constexpr int64_t block = 1024;
  const float coldness = 1 / temperature;
  float top = -std::numeric_limits<float>::max();
  double total = 0;
  double moment = 0;  // Σ share * log(share), for shares of exp((logit - top) / temperature).
  for (int64_t first = 0; first < length; first += block) {
    const int64_t size = smaller(block, length - first);
    if (const float higher = largest(logits + first, size); higher > top) {
      const double drop = (double{top} - higher) * coldness;
      const double shrink = __builtin_exp(drop);
      moment = (moment + total * drop) * shrink;
      total *= shrink;
      top = higher;
    }
    Floats moments{};
    total += sum_over(size, [&](int64_t index, auto count) {
      __builtin_prefetch(logits + first + block + index);
      const Floats log_share = (load(logits + first + index, count) - top) * coldness;
      const Floats share = exp(log_share);
      moments += first_lanes(share * log_share, count);
      return share;
    });
    moment += sum_of_lanes(moments);
  }
  const double log_total = __builtin_log(total);
  return {top, static_cast<float>(log_total), static_cast<float>(log_total - moment / total)};
}

[[gnu::flatten]] inline void score_logits(const HeadArguments& task, Range rows) {
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const float* logits = task.logits + row * task.vocabulary;
    const Softmax softmax = summarise(logits, task.vocabulary, task.temperature);
    const float target = logits[task.targets[row]];
    task.log_probs[row] = (target - softmax.top) / task.temperature - softmax.log_total;
    task.entropy[row] = softmax.entropy;
    task.is_top[row] = target >= softmax.top ? 1 : 0;
    task.log_sum_exp[row] = softmax.top / task.temperature + softmax.log_total;
  }
}

[[gnu::flatten]] inline void logit_gradients(const HeadArguments& task, Range rows) {
  const float coldness = 1 / task.temperature;
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const float* logits = task.logits + row * task.vocabulary;
    const Array out = task.by_logit + row * task.vocabulary;
    const float by_target = task.by_log_prob[row] * coldness;
    const float by_entropy = task.by_entropy ? task.by_entropy[row] * coldness : 0;
    const float constant = -by_target - by_entropy * task.entropy[row];
    const auto through_softmax = [=](Floats log_prob) {
      return exp(log_prob) * (constant - by_entropy * log_prob);
    };

    // Measured from the target, whose log-probability is finer than a large log-sum-exp.
    const float target = logits[task.targets[row]];
    const float target_log_prob = task.log_probs[row];
    for_each_vector(task.vocabulary, [&](int64_t index, auto count) {
      store(out + index, through_softmax((load(logits + index, count) - target) * coldness + target_log_prob),
            count);
    });
    store(out + task.targets[row], through_softmax(splat(target_log_prob)) + by_target, 1);
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
