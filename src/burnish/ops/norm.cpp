#include "burnish/ops/norm.h"

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {
namespace {

struct Standardised {
  Tensor values;  ///< [tokens, width], before the weight and bias.
  Tensor scale;   ///< [tokens, 1]
};

Standardised standardise(const Tensor& sum, const Norm& norm) {
  const Tensor centred = norm.bias.defined() ? sum - sum.mean(1, true) : sum;
  const Tensor scale = (centred.square().mean(1, true) + norm.epsilon).rsqrt();
  return {centred * scale, scale};
}

Tensor gain(const Norm& norm) {
  return norm.weight.to(at::kFloat) + norm.weight_offset;
}

}  // namespace

NormOutput add_norm(const Tensor& residual, const Tensor& delta, const Norm& norm) {
  const Tensor sum = delta.defined() ? residual + delta : residual;
  const Tensor normed = standardise(sum, norm).values * gain(norm);
  if (norm.bias.defined()) normed.add_(norm.bias);
  return {sum, normed.to(norm.weight.scalar_type())};
}

Tensor add_norm_backward(const Tensor& normed_gradient, const Tensor& sum_gradient, const Tensor& sum,
                         const Norm& norm, const NormGradients& gradients) {
  const auto [values, scale] = standardise(sum, norm);
  const Tensor grad_output = normed_gradient.to(at::kFloat);
  if (gradients.weight.defined()) gradients.weight.add_((grad_output * values).sum(0));
  if (gradients.bias.defined()) gradients.bias.add_(grad_output.sum(0));

  const Tensor weighted = grad_output * gain(norm);
  const Tensor result = weighted - values * (weighted * values).mean(1, true);
  if (norm.bias.defined()) result.sub_(weighted.mean(1, true));
  return sum_gradient.defined() ? result * scale + sum_gradient : result * scale;
}

}  // namespace plain

namespace {

/// Checks the arguments, and returns the compute dtype.
at::ScalarType check_norm(const Tensor& residual, const Norm& norm) {
  const at::ScalarType dtype = compute_dtype("A norm's weight", norm.weight);
  const int64_t width = norm.weight.numel();
  check_tensor("A norm's weight", norm.weight, {width}, dtype);
  check_optional_tensor("A norm's bias", norm.bias, {width}, dtype);
  check_tensor("The residual", residual, {residual.size(0), width}, at::kFloat);
  return dtype;
}

}  // namespace

NormOutput add_norm(Backend backend, const Tensor& residual, const Tensor& delta, const Norm& norm) {
  check_optional_tensor("The residual's delta", delta, residual.sizes(), check_norm(residual, norm));
  return dispatch(backend, plain::add_norm, cpu::add_norm, cuda::add_norm)(residual, delta, norm);
}

Tensor add_norm_backward(Backend backend, const Tensor& normed_gradient, const Tensor& sum_gradient,
                         const Tensor& sum, const Norm& norm, const NormGradients& gradients) {
  check_tensor("A norm's output gradient", normed_gradient, sum.sizes(), check_norm(sum, norm));
  check_optional_tensor("The residual's gradient", sum_gradient, sum.sizes(), at::kFloat);
  check_optional_tensor("A norm's weight gradient", gradients.weight, norm.weight.sizes(), at::kFloat);
  check_optional_tensor("A norm's bias gradient", gradients.bias, norm.weight.sizes(), at::kFloat);
  return dispatch(backend, plain::add_norm_backward, cpu::add_norm_backward, cuda::add_norm_backward)(
      normed_gradient, sum_gradient, sum, norm, gradients);
}

}  // namespace burnish::ops
