#pragma once

// How a row starts and learns. The CPU's and CUDA's kernels share this source, and plain.cpp is its
// specification. A `Team` is the threads that share a row: it has `first`, `size`, `sum`, `sum_over` and
// `wait`.

#include <cmath>

#include "burnish/sparse/row.h"

// Before a loop whose turns are independent. Left alone, GCC unrolls a short one first, and then cannot
// vectorise it.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define BURNISH_VECTOR_LOOP _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#else
#define BURNISH_VECTOR_LOOP
#endif

namespace burnish::sparse {

struct Rule {
  Optimizer optimizer = Optimizer::sgd;
  float learning_rate = 0;
  float first_order_learning_rate = 0;
  float initial_g2sum = 3;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;
  float weight_bound = INFINITY;
  bool divides_by_shows = false;
  float initial_range = 0;
  float admission_threshold = 0;
  float nonclick_weight = 0.1F;
  float click_weight = 1;
  RandomKey seed = 0;
  uint32_t step = 0;

  BURNISH_ANYWHERE float score(float show, float click) const {
    return nonclick_weight * (show - click) + click_weight * click;
  }
};

/// What a step gathered for one key follows its gradient's `Layout::values()` floats.
enum Count { shows, clicks, counts };

struct Alone {
  static constexpr int first = 0;
  static constexpr int size = 1;

  BURNISH_ANYWHERE float sum(float value) const { return value; }
  BURNISH_ANYWHERE void wait() const {}

  /// In an order that vector instructions can follow.
  template <typename Term>
  BURNISH_ANYWHERE float sum_over(int count, Term term) const {
    constexpr int lanes = 4;
    float sums[lanes] = {};
    int at = 0;
    for (; at + lanes <= count; at += lanes) {
      BURNISH_VECTOR_LOOP
      for (int lane = 0; lane < lanes; ++lane) sums[lane] += term(at + lane);
    }
    float sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    for (; at < count; ++at) sum += term(at);
    return sum;
  }
};

/// Uniform within the initial range, and a function of the seed, slot, key and column alone.
template <typename Team>
BURNISH_ANYWHERE void start_vector(Team team, const Rule& rule, const RowHeader& header, float* vector,
                                   int width) {
  const RandomKey stream = derive_key(derive_key(rule.seed, header.slot), header.key());
  for (int i = team.first; i < width; i += Team::size) {
    const auto bits = static_cast<int32_t>(random_bits(stream, static_cast<uint32_t>(i)));
    vector[i] = static_cast<float>(bits) * (rule.initial_range * 0x1p-31F);
  }
}

/// Some weights of a row, with their state and their gradient's sum.
template <typename Team>
struct Descent {
  Team team;
  const Rule rule;  ///< A copy, which no weight can overlap.
  float rate;
  float* __restrict weights;
  float* __restrict state;
  const float* __restrict sums;
  int size;
  float share;  ///< Of the sum, which is the gradient.

  BURNISH_ANYWHERE float gradient(int i) const { return sums[i] * share + rule.weight_decay * weights[i]; }

  BURNISH_ANYWHERE void lower(int i, float by) const {
    const float weight = weights[i] - by;
    const float bound = rule.weight_bound;
    const float capped = weight > bound ? bound : weight;
    weights[i] = capped < -bound ? -bound : capped;
  }

  BURNISH_ANYWHERE void lower_all(float factor) const {
    BURNISH_VECTOR_LOOP
    for (int i = team.first; i < size; i += Team::size) lower(i, factor * gradient(i));
  }

  BURNISH_ANYWHERE float paddle_rate(float squares) const {
    return rate * sqrtf(rule.initial_g2sum / (rule.initial_g2sum + squares));
  }

  BURNISH_ANYWHERE void adagrad() const {
    const float before = state[0];
    const float squares = team.sum_over(size, [&](int i) { return gradient(i) * gradient(i); });
    const float after = before + squares / static_cast<float>(size);
    lower_all(rule.optimizer == Optimizer::adagrad ? paddle_rate(before)
                                                   : rate / (sqrtf(after) + rule.epsilon));
    team.wait();
    if (team.first == 0) state[0] = after;
  }

  BURNISH_ANYWHERE void std_adagrad() const {
    for (int i = team.first; i < size; i += Team::size) {
      const float slope = gradient(i);
      lower(i, paddle_rate(state[i]) * slope);
      state[i] += slope * slope;
    }
  }

  /// The state is the first moments, the second, then 1 - beta1^steps and 1 - beta2^steps.
  template <bool IsShared>
  BURNISH_ANYWHERE void adam() const {
    const int moments = IsShared ? 1 : size;
    float* const corrections = state + moments + moments;
    const float first_correction = rule.beta1 * corrections[0] + (1 - rule.beta1);
    const float second_correction = rule.beta2 * corrections[1] + (1 - rule.beta2);
    const float step_size = rate * sqrtf(second_correction) / first_correction;
    float firsts = 0;
    float seconds = 0;
    for (int i = team.first; i < size; i += Team::size) {
      const int at = IsShared ? 0 : i;
      const float slope = gradient(i);
      const float first = rule.beta1 * state[at] + (1 - rule.beta1) * slope;
      const float second = rule.beta2 * state[moments + at] + (1 - rule.beta2) * slope * slope;
      lower(i, step_size * first / (sqrtf(second) + rule.epsilon));
      if constexpr (IsShared) {
        firsts += first;
        seconds += second;
      } else {
        state[at] = first;
        state[moments + at] = second;
      }
    }
    firsts = team.sum(firsts);
    seconds = team.sum(seconds);
    team.wait();
    if (team.first != 0) return;
    if constexpr (IsShared) {
      state[0] = firsts / static_cast<float>(size);
      state[1] = seconds / static_cast<float>(size);
    }
    corrections[0] = first_correction;
    corrections[1] = second_correction;
  }

  BURNISH_ANYWHERE void run() const {
    if (size == 0) return;
    switch (rule.optimizer) {
      case Optimizer::sgd:
        return lower_all(rate);
      case Optimizer::adagrad:
      case Optimizer::rowwise_adagrad:
        return adagrad();
      case Optimizer::std_adagrad:
        return std_adagrad();
      case Optimizer::adam:
        return adam<false>();
      case Optimizer::shared_adam:
        return adam<true>();
    }
  }
};

/// One step of one row. `sums` is its gradient, then its counts. `width` is the layout's, as a constant if
/// the caller has it so.
template <typename Team>
BURNISH_ANYWHERE void update_row(Team team, const Rule& rule, const Layout& layout, int width, float* row,
                                 const float* sums) {
  RowHeader header = header_of(row);
  const int first_order = layout.vector_at - layout.values_at;
  const float show = sums[first_order + width + shows];
  const float click = sums[first_order + width + clicks];
  const float share = rule.divides_by_shows ? 1 / show : 1;
  header.show += show;
  header.click += click;
  header.delta_score += rule.score(show, click);
  header.last_step = rule.step;
  header.unseen_days = 0;
  header.flags |= RowHeader::changed;

  if (first_order != 0) {
    const float rate = rule.first_order_learning_rate;
    Descent<Team>{team, rule, rate, row + layout.values_at, row + header_words, sums, 1, share}.run();
  }
  float* const vector = row + layout.vector_at;
  if (header.is(RowHeader::admitted)) {
    Descent<Team>{team, rule, rule.learning_rate, vector, vector + width, sums + first_order, width, share}
        .run();
  } else if (rule.score(header.show, header.click) >= rule.admission_threshold) {
    header.flags |= RowHeader::admitted;
    start_vector(team, rule, header, vector, width);
  }
  team.wait();
  if (team.first == 0) header_of(row) = header;
}

}  // namespace burnish::sparse
