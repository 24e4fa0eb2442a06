#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// The parameters of RMSNorm, or of LayerNorm if there is a bias. Both are [width] in the compute dtype.
struct Norm {
  Tensor weight;
  Tensor bias;
  float epsilon = 0;
  float weight_offset = 0;  ///< Added to the weight in float32, since Gemma stores its gains minus 1.
};

struct NormOutput {
  Tensor sum;  ///< [tokens, width] float32: residual + delta. It is `residual` itself when there is no delta.
  Tensor normed;  ///< [tokens, width] in the compute dtype.
};

/// Adds an optional delta [tokens, width] (compute dtype) to residual [tokens, width] (float32), and
/// normalises the sum. Neither input changes.
NormOutput add_norm(Backend backend, const Tensor& residual, const Tensor& delta, const Norm& norm);

/// Optional float32 buffers [width], into which the parameters' gradients accumulate.
struct NormGradients {
  Tensor weight;
  Tensor bias;
};

/// Returns the gradient with respect to `sum` [tokens, width] (float32). It is `normed_gradient` (compute
/// dtype) propagated back through the norm, plus the optional `sum_gradient` (float32). Accumulates into
/// `gradients`, and does not change the inputs.
Tensor add_norm_backward(Backend backend, const Tensor& normed_gradient, const Tensor& sum_gradient,
                         const Tensor& sum, const Norm& norm, const NormGradients& gradients);

}  // namespace burnish::ops
