#pragma once

#include <cmath>

#include "burnish/core/tensor.h"
#include "burnish/ops/adamw_arguments.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// The sum of the squares of a float32 vector, as a float32 scalar on its device.
Tensor sum_of_squares(Backend backend, const Tensor& values);

/// A vector of float32 values or, with the other two, of uint8 codes as in bitsandbytes' 8-bit Adam.
struct Moment {
  Tensor values;
  Tensor scales;  ///< One for each `moment_block` codes.
  Tensor map;     ///< `dynamic_map` on the device: the signed one for the first moment.
};

/// Flat buffers of equal length.
struct AdamBuffers {
  Tensor master;    ///< Float32, or bfloat16 for stochastic rounding.
  Tensor compute;   ///< A float32 `master`'s copy in 16 bits, if there is one.
  Tensor gradient;  ///< Float32.
  Moment first;
  Moment second;
};

struct AdamStep {
  double learning_rate = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double gradient_scale = 1;  ///< The factor that gradient clipping applies.
  int64_t number = 1;         ///< The step count, starting at 1.

  /// Stochastic rounding draws the numbers of this stream, from `first_element` on.
  RandomKey rounding_key = 0;
  int64_t first_element = 0;

  double correction(double beta) const { return 1 - std::pow(beta, number); }
  AdamFactors factors() const;
};

/// Takes one step of torch.optim.AdamW on the scaled gradient. The same kernel refreshes `compute` and zeroes
/// `gradient`. Unlike bitsandbytes, it never encodes a positive second moment as zero, which would make the
/// next update of a weight with no gradient enormous.
void adamw(Backend backend, const AdamBuffers& buffers, const AdamStep& step);

}  // namespace burnish::ops
