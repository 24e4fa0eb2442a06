#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// RMSNorm's weight [width] in the compute dtype. With a bias [width] it is LayerNorm.
struct Norm {
  Tensor weight;
  Tensor bias;
  float epsilon = 0;
};

struct Normed {
  Tensor sum;  ///< [tokens, width] float32: residual + delta. It is `residual` itself when there is no delta.
  Tensor normed;  ///< [tokens, width] in the compute dtype.
};

/// Adds an optional delta [tokens, width] (compute dtype) to residual [tokens, width] (float32), and
/// normalises the sum. Neither input changes.
Normed add_norm(Backend backend, const Tensor& residual, const Tensor& delta, const Norm& norm);

/// Optional float32 accumulators [width].
struct NormGradients {
  Tensor weight;
  Tensor bias;
};

/// Returns the gradient of `sum` [tokens, width] (float32): what comes through `normed_gradient` (compute
/// dtype) plus the optional `sum_gradient` (float32). Adds into `gradients`; the inputs do not change.
Tensor add_norm_backward(Backend backend, const Tensor& normed_gradient, const Tensor& sum_gradient,
                         const Tensor& sum, const Norm& norm, const NormGradients& gradients);

}  // namespace burnish::ops
