#pragma once

#include <cmath>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// The sum of the squares of a float32 vector, as a float32 scalar on its device.
Tensor sum_of_squares(Backend backend, const Tensor& values);

/// Vectors of one length, float32 but for `compute`.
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
  double gradient_scale = 1;  ///< From clipping.
  int64_t number = 1;         ///< Of this step, from 1.

  double correction(double beta) const { return 1 - std::pow(beta, number); }
};

/// One step of torch.optim.AdamW on the scaled gradient. The same pass refreshes `compute` and zeroes
/// `gradient`.
void adamw(Backend backend, const AdamBuffers& buffers, const AdamStep& step);

}  // namespace burnish::ops
