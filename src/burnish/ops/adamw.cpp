#include "burnish/ops/adamw.h"

#include <cmath>

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {

Tensor sum_of_squares(const Tensor& values) {
  return values.square().sum();
}

void adamw(const AdamBuffers& buffers, const AdamStep& step) {
  const Tensor& gradient = buffers.gradient.mul_(step.gradient_scale);
  buffers.first_moment.lerp_(gradient, 1 - step.beta1);
  buffers.second_moment.mul_(step.beta2).addcmul_(gradient, gradient, 1 - step.beta2);
  gradient.zero_();

  const Tensor denominator =
      buffers.second_moment.sqrt().div_(std::sqrt(step.correction(step.beta2))).add_(step.epsilon);
  buffers.master.mul_(1 - step.learning_rate * step.weight_decay)
      .addcdiv_(buffers.first_moment, denominator, -step.learning_rate / step.correction(step.beta1));
  if (buffers.compute.defined()) buffers.compute.copy_(buffers.master);
}

}  // namespace plain

Tensor sum_of_squares(Backend backend, const Tensor& values) {
  check_tensor("The input of sum_of_squares", values, {values.numel()}, at::kFloat);
  return dispatch(backend, plain::sum_of_squares, cpu::sum_of_squares, cuda::sum_of_squares)(values);
}

void adamw(Backend backend, const AdamBuffers& buffers, const AdamStep& step) {
  const int64_t length = buffers.master.numel();
  check_tensor("The master weights", buffers.master, {length}, at::kFloat);
  check_optional_tensor("The compute weights", buffers.compute, {length}, at::kBFloat16);
  check_tensor("The gradient", buffers.gradient, {length}, at::kFloat);
  check_tensor("The first moment", buffers.first_moment, {length}, at::kFloat);
  check_tensor("The second moment", buffers.second_moment, {length}, at::kFloat);
  require(step.number >= 1, "AdamW counts steps from 1, but was given {}.", step.number);
  dispatch(backend, plain::adamw, cpu::adamw, cuda::adamw)(buffers, step);
}

}  // namespace burnish::ops
