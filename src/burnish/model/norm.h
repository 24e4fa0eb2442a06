#pragma once

#include <utility>

#include "burnish/model/block.h"
#include "burnish/ops/norm.h"

namespace burnish {

/// RMSNorm or, with a bias, LayerNorm. With no weight it passes its input through, in the compute dtype.
struct Norm {
  Handle weight;
  Handle bias;
  float epsilon = 0;
  float weight_offset = 0;

  ops::NormOutput forward(const BlockContext& context, const Hidden& input) const {
    if (weight) return ops::add_norm(context.backend, input.residual, input.delta, fetch(context));
    const Tensor sum = input.delta.defined() ? input.residual + input.delta : input.residual;
    return {sum, sum.to(context.weights.dtype())};
  }

  /// The gradient of `sum`: what comes through the norm, plus `sum_gradient`, which is optional if there is a
  /// weight.
  Tensor backward(const BlockContext& context, const Tensor& normed_gradient, const Tensor& sum_gradient,
                  const Tensor& sum) const {
    if (!weight) return sum_gradient + normed_gradient;
    return ops::add_norm_backward(context.backend, normed_gradient, sum_gradient, sum, fetch(context),
                                  {context.weights.gradient(weight), context.weights.gradient(bias)});
  }

  ops::Norm fetch(const BlockContext& context) const {
    return {context.weights.compute(weight), context.weights.compute(bias), epsilon, weight_offset};
  }
};

/// The end of a residual branch: an optional norm of its output, and then a multiplier.
struct BranchOutput {
  Norm norm;
  float multiplier = 1;

  /// Returns the delta for the residual stream, and may overwrite `output`. A norm keeps its input in
  /// `saved`.
  Tensor forward(const BlockContext& context, Tensor output, Tensor& saved) const {
    if (norm.weight) {
      saved = output;
      output = norm.forward(context, {saved.to(at::kFloat)}).normed;
    }
    return multiplier == 1 ? output : output.mul_(multiplier);
  }

  /// Returns the output's gradient in the compute dtype from the residual stream's, and releases `saved`.
  Tensor backward(const BlockContext& context, const Tensor& gradient, Tensor& saved) const {
    const at::ScalarType dtype = context.weights.dtype();
    Tensor scaled = (multiplier == 1 ? gradient : gradient * multiplier).to(dtype);
    if (!norm.weight) return scaled;
    return norm.backward(context, scaled, {}, std::exchange(saved, {}).to(at::kFloat)).to(dtype);
  }
};

}  // namespace burnish
