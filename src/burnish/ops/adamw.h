#pragma once

#include <cmath>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// The sum of the squares of a float32 vector, as a float32 scalar on its device.
Tensor sum_of_squares(Backend backend, const Tensor& values);

/// Flat buffers of equal length. All except `compute` are float32.
struct AdamBuffers {
  Tensor master;
  Tensor compute;  ///< The bfloat16 copy of `master`, if there is one.
  Tensor gradient;
  Tensor first_moment;
  Tensor second_moment;
};

struct AdamStep {
  double learning_rate = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double gradient_scale = 1;  ///< The factor that gradient clipping applies.
  int64_t number = 1;         ///< The step count, starting at 1.

  double correction(double beta) const { return 1 - std::pow(beta, number); }
};

/// Takes one step of torch.optim.AdamW on the scaled gradient. The same kernel refreshes `compute` and zeroes
/// `gradient`.
void adamw(Backend backend, const AdamBuffers& buffers, const AdamStep& step);

}  // namespace burnish::ops
