#include "burnish/ops/adamw.h"

#include <cmath>

#include "burnish/core/numbers.h"
#include "burnish/ops/dispatch.h"
#include "burnish/ops/random_bits.h"

namespace burnish::ops {
namespace plain {

Tensor sum_of_squares(const Tensor& values) {
  return values.square().sum();
}

namespace {

Tensor decoded(const Moment& moment) {
  return moment.scales.defined() ? decode_blocks(moment.values, moment.scales, moment.map, moment_block)
                                 : moment.values;
}

void encode(const Tensor& values, const Moment& moment, bool keeps_positive) {
  if (!moment.scales.defined()) return;
  const auto [codes, scales] = encode_blocks(values, moment.map, moment_block);
  moment.values.copy_(keeps_positive ? codes.maximum((values > 0).to(at::kByte)) : codes);
  moment.scales.copy_(scales);
}

Tensor round_at_random(const Tensor& values, const AdamStep& step) {
  const auto integers = values.options().dtype(at::kLong);
  const Tensor key = at::full({1}, static_cast<int64_t>(step.rounding_key), integers);
  const Tensor bits = random_bits(key, at::arange(values.numel(), integers) + step.first_element);
  return ((values.view(at::kInt) + at::bitwise_right_shift(bits, 16).to(at::kInt)) & -0x10000)
      .view(at::kFloat);
}

}  // namespace

void adamw(const AdamBuffers& buffers, const AdamStep& step) {
  const Tensor& gradient = buffers.gradient.mul_(step.gradient_scale);
  const Tensor first = decoded(buffers.first).lerp_(gradient, 1 - step.beta1);
  const Tensor second = decoded(buffers.second).mul_(step.beta2).addcmul_(gradient, gradient, 1 - step.beta2);
  gradient.zero_();
  encode(first, buffers.first, /*keeps_positive=*/false);
  encode(second, buffers.second, /*keeps_positive=*/true);

  const Tensor denominator = second.sqrt().div_(std::sqrt(step.correction(step.beta2))).add_(step.epsilon);
  const Tensor weights = buffers.master.to(at::kFloat)
                             .mul_(1 - step.learning_rate * step.weight_decay)
                             .addcdiv_(first, denominator, -step.learning_rate / step.correction(step.beta1));
  if (buffers.master.scalar_type() != at::kFloat) buffers.master.copy_(round_at_random(weights, step));
  if (buffers.compute.defined()) buffers.compute.copy_(weights);
}

}  // namespace plain

Tensor sum_of_squares(Backend backend, const Tensor& values) {
  check_tensor("The input of sum_of_squares", values, {values.numel()}, at::kFloat);
  return dispatch(backend, plain::sum_of_squares, cpu::sum_of_squares, cuda::sum_of_squares)(values);
}

AdamFactors AdamStep::factors() const {
  return {.gradient_scale = static_cast<float>(gradient_scale),
          .decay = static_cast<float>(1 - learning_rate * weight_decay),
          .one_minus_beta1 = static_cast<float>(1 - beta1),
          .beta2 = static_cast<float>(beta2),
          .one_minus_beta2 = static_cast<float>(1 - beta2),
          .step_size = static_cast<float>(learning_rate / correction(beta1)),
          .inverse_sqrt_correction = static_cast<float>(1 / std::sqrt(correction(beta2))),
          .epsilon = static_cast<float>(epsilon),
          .rounding_key = rounding_key,
          .first_element = first_element};
}

void adamw(Backend backend, const AdamBuffers& buffers, const AdamStep& step) {
  if (buffers.compute.defined() && buffers.compute.scalar_type() == at::kHalf) {
    adamw(backend, {buffers.master, {}, buffers.gradient, buffers.first, buffers.second}, step);
    buffers.compute.copy_(buffers.master);
    return;
  }
  const int64_t length = buffers.master.numel();
  const bool rounds = buffers.master.scalar_type() == at::kBFloat16 && !buffers.compute.defined();
  check_tensor("The master weights", buffers.master, {length}, rounds ? at::kBFloat16 : at::kFloat);
  check_optional_tensor("The compute weights", buffers.compute, {length}, at::kBFloat16);
  check_tensor("The gradient", buffers.gradient, {length}, at::kFloat);
  const bool is_8bit = buffers.first.scales.defined();
  for (const Moment& moment : {buffers.first, buffers.second}) {
    check_tensor("A moment", moment.values, {length}, is_8bit ? at::kByte : at::kFloat);
    if (!is_8bit) continue;
    check_tensor("A moment's scales", moment.scales, {divide_up(length, moment_block)}, at::kFloat);
    check_tensor("A moment's map", moment.map, {256}, at::kFloat);
  }
  require(step.number >= 1, "AdamW counts steps from 1, but was given {}.", step.number);
  dispatch(backend, plain::adamw, cpu::adamw, cuda::adamw)(buffers, step);
}

}  // namespace burnish::ops
