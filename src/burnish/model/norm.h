#pragma once

#include "burnish/model/block.h"
#include "burnish/ops/norm.h"

namespace burnish {

/// RMSNorm or, with a bias, LayerNorm.
struct Norm {
  Handle weight;
  Handle bias;
  float epsilon = 0;

  ops::NormOutput forward(const BlockContext& context, const Hidden& input) const {
    return ops::add_norm(context.backend, input.residual, input.delta, fetch(context));
  }

  /// The gradient of `sum`: what comes through the norm, plus the optional `sum_gradient`.
  Tensor backward(const BlockContext& context, const Tensor& normed_gradient, const Tensor& sum_gradient,
                  const Tensor& sum) const {
    return ops::add_norm_backward(context.backend, normed_gradient, sum_gradient, sum, fetch(context),
                                  {context.weights.gradient(weight), context.weights.gradient(bias)});
  }

  ops::Norm fetch(const BlockContext& context) const {
    return {context.weights.compute(weight), context.weights.compute(bias), epsilon};
  }
};

}  // namespace burnish
