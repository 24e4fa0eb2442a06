#include "burnish/ops/activation.h"

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {
namespace {

Tensor activation_gradient(Activation activation, const Tensor& grad_output, const Tensor& values) {
  if (activation == Activation::gelu_tanh) return at::gelu_backward(grad_output, values, "tanh");
  const auto halves = values.chunk(2, 1);
  if (activation == Activation::geglu) {
    return at::cat({at::gelu_backward(grad_output * halves[1], halves[0], "tanh"),
                    grad_output * at::gelu(halves[0], "tanh")},
                   1);
  }
  const Tensor sigmoid = halves[0].sigmoid();
  const Tensor silu = halves[0] * sigmoid;
  const Tensor slope = sigmoid + silu * (1 - sigmoid);
  return at::cat({grad_output * halves[1] * slope, grad_output * silu}, 1);
}

}  // namespace

Tensor activate(Activation activation, const Tensor& input) {
  const Tensor values = input.to(at::kFloat);
  if (activation == Activation::gelu_tanh) return at::gelu(values, "tanh").to(input.scalar_type());
  const auto halves = values.chunk(2, 1);
  const Tensor gate = activation == Activation::geglu ? at::gelu(halves[0], "tanh") : at::silu(halves[0]);
  return (gate * halves[1]).to(input.scalar_type());
}

Tensor activate_backward(Activation activation, const Tensor& output_gradient, const Tensor& input,
                         const Tensor& output) {
  const Tensor gradient =
      activation_gradient(activation, output_gradient.to(at::kFloat), input.to(at::kFloat));
  if (output.defined()) output.copy_(activate(activation, input));
  return gradient.to(input.scalar_type());
}

}  // namespace plain

namespace {

/// Checks the input, and returns the output's width.
int64_t check_activation(Activation activation, const Tensor& input) {
  const int64_t parts = is_gated(activation) ? 2 : 1;
  const int64_t width = input.size(1) / parts;
  check_tensor("An activation's input", input, {input.size(0), parts * width},
               compute_dtype("An activation's input", input));
  return width;
}

}  // namespace

Tensor activate(Backend backend, Activation activation, const Tensor& input) {
  check_activation(activation, input);
  return dispatch(backend, plain::activate, cpu::activate, cuda::activate)(activation, input);
}

Tensor activate_backward(Backend backend, Activation activation, const Tensor& output_gradient,
                         const Tensor& input, const Tensor& output) {
  check_tensor("An activation's output gradient", output_gradient,
               {input.size(0), check_activation(activation, input)}, input.scalar_type());
  check_optional_tensor("An activation's output", output, output_gradient.sizes(), input.scalar_type());
  return dispatch(backend, plain::activate_backward, cpu::activate_backward, cuda::activate_backward)(
      activation, output_gradient, input, output);
}

}  // namespace burnish::ops
