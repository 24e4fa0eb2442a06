#pragma once

// Row initialisation and the sparse optimizers. The CPU and CUDA kernels share this source, and plain.cpp is
// its specification. A `ThreadGroup` is the threads that update one row together. It has `first` (this
// thread's index), `size`, `sum`, `sum_over` and `wait` (a barrier).

#include <cmath>

#include "burnish/sparse/row.h"

// Marks a loop whose iterations are independent. Without it GCC unrolls a short loop first, and then cannot
// vectorise it.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define BURNISH_VECTOR_LOOP _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#else
#define BURNISH_VECTOR_LOOP
#endif

namespace burnish::sparse {

/// The hyperparameters that the kernels need to create, admit and update rows.
struct OptimizerArgs {
  Optimizer optimizer = Optimizer::sgd;
  float learning_rate = 0;
  float first_order_learning_rate = 0;
  float initial_g2sum = 3;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;
  float weight_bound = INFINITY;
  bool mean_reduction = false;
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

/// A key's sums for one step are its `Layout::values()` gradient floats, followed by these counts.
enum Count { shows, clicks, num_counts };

/// The `ThreadGroup` that updates a row on a CPU.
struct SingleThread {
  static constexpr int first = 0;
  static constexpr int size = 1;

  BURNISH_ANYWHERE float sum(float value) const { return value; }
  BURNISH_ANYWHERE void wait() const {}

  /// Sums in a fixed order that the compiler can vectorise.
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

/// Initialises a vector uniformly within the initial range. Each value depends only on the seed, slot, key
/// and column.
template <typename ThreadGroup>
BURNISH_ANYWHERE void initialise_vector(ThreadGroup threads, const OptimizerArgs& args,
                                        const RowHeader& header, float* vector, int width) {
  const RandomKey stream = derive_key(derive_key(args.seed, header.slot), header.key());
  for (int i = threads.first; i < width; i += ThreadGroup::size) {
    const auto bits = static_cast<int32_t>(random_bits(stream, static_cast<uint32_t>(i)));
    vector[i] = static_cast<float>(bits) * (args.initial_range * 0x1p-31F);
  }
}

/// One optimizer step on a row's first-order weight or on its vector.
template <typename ThreadGroup>
struct OptimizerStep {
  ThreadGroup threads;
  const OptimizerArgs args;  ///< A copy, so that it cannot alias the weights.
  float rate;
  float* __restrict weights;
  float* __restrict state;
  const float* __restrict sums;
  int size;
  float scale;  ///< The gradient is `sums` times this.

  BURNISH_ANYWHERE float gradient(int i) const { return sums[i] * scale + args.weight_decay * weights[i]; }

  BURNISH_ANYWHERE void subtract(int i, float by) const {
    const float weight = weights[i] - by;
    const float bound = args.weight_bound;
    const float capped = weight > bound ? bound : weight;
    weights[i] = capped < -bound ? -bound : capped;
  }

  BURNISH_ANYWHERE void subtract_scaled_gradient(float factor) const {
    BURNISH_VECTOR_LOOP
    for (int i = threads.first; i < size; i += ThreadGroup::size) subtract(i, factor * gradient(i));
  }

  BURNISH_ANYWHERE float paddle_rate(float squares) const {
    return rate * sqrtf(args.initial_g2sum / (args.initial_g2sum + squares));
  }

  BURNISH_ANYWHERE void adagrad() const {
    const float before = state[0];
    const float squares = threads.sum_over(size, [&](int i) { return gradient(i) * gradient(i); });
    const float after = before + squares / static_cast<float>(size);
    subtract_scaled_gradient(args.optimizer == Optimizer::adagrad ? paddle_rate(before)
                                                                  : rate / (sqrtf(after) + args.epsilon));
    threads.wait();
    if (threads.first == 0) state[0] = after;
  }

  BURNISH_ANYWHERE void std_adagrad() const {
    for (int i = threads.first; i < size; i += ThreadGroup::size) {
      const float grad = gradient(i);
      subtract(i, paddle_rate(state[i]) * grad);
      state[i] += grad * grad;
    }
  }

  /// The state holds the first moments, the second moments, 1 - beta1^steps and 1 - beta2^steps.
  template <bool IsShared>
  BURNISH_ANYWHERE void adam() const {
    const int moments = IsShared ? 1 : size;
    float* const corrections = state + moments + moments;
    const float first_correction = args.beta1 * corrections[0] + (1 - args.beta1);
    const float second_correction = args.beta2 * corrections[1] + (1 - args.beta2);
    const float step_size = rate * sqrtf(second_correction) / first_correction;
    float firsts = 0;
    float seconds = 0;
    for (int i = threads.first; i < size; i += ThreadGroup::size) {
      const int at = IsShared ? 0 : i;
      const float grad = gradient(i);
      const float first = args.beta1 * state[at] + (1 - args.beta1) * grad;
      const float second = args.beta2 * state[moments + at] + (1 - args.beta2) * grad * grad;
      subtract(i, step_size * first / (sqrtf(second) + args.epsilon));
      if constexpr (IsShared) {
        firsts += first;
        seconds += second;
      } else {
        state[at] = first;
        state[moments + at] = second;
      }
    }
    firsts = threads.sum(firsts);
    seconds = threads.sum(seconds);
    threads.wait();
    if (threads.first != 0) return;
    if constexpr (IsShared) {
      state[0] = firsts / static_cast<float>(size);
      state[1] = seconds / static_cast<float>(size);
    }
    corrections[0] = first_correction;
    corrections[1] = second_correction;
  }

  BURNISH_ANYWHERE void run() const {
    if (size == 0) return;
    switch (args.optimizer) {
      case Optimizer::sgd:
        return subtract_scaled_gradient(rate);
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

/// Updates one row. `sums` holds its gradient, then its counts. `width` equals layout.width(), and is
/// separate so that the caller can pass a compile-time constant.
template <typename ThreadGroup>
BURNISH_ANYWHERE void update_row(ThreadGroup threads, const OptimizerArgs& args, const Layout& layout,
                                 int width, float* row, const float* sums) {
  RowHeader header = header_of(row);
  const int first_order = layout.vector_at - layout.values_at;
  const float show = sums[first_order + width + shows];
  const float click = sums[first_order + width + clicks];
  const float scale = args.mean_reduction ? 1 / show : 1;
  header.show += show;
  header.click += click;
  header.delta_score += args.score(show, click);
  header.last_step = args.step;
  header.unseen_days = 0;
  header.flags |= RowHeader::changed;

  if (first_order != 0) {
    const float rate = args.first_order_learning_rate;
    OptimizerStep<ThreadGroup>{threads, args, rate, row + layout.values_at, row + header_words,
                               sums,    1,    scale}
        .run();
  }
  float* const vector = row + layout.vector_at;
  if (header.is(RowHeader::admitted)) {
    OptimizerStep<ThreadGroup>{threads, args, args.learning_rate, vector, vector + width, sums + first_order,
                               width,   scale}
        .run();
  } else if (args.score(header.show, header.click) >= args.admission_threshold) {
    header.flags |= RowHeader::admitted;
    initialise_vector(threads, args, header, vector, width);
  }
  threads.wait();
  if (threads.first == 0) header_of(row) = header;
}

}  // namespace burnish::sparse
