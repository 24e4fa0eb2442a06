// The operators of a decoder layer, except attention.

#include <cmath>

#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops::cuda {
namespace {

void launch_activation(Activation activation, const Tensor& input, const Tensor& output_gradient,
                       const Tensor& result) {
  const Launcher on(input);
  const Tensor& output = output_gradient.defined() ? output_gradient : result;
  dispatch_dtype(input, [&]<typename T>(T) {
    on.launch(Activate<T>{.input = on(input),
                          .output_gradient = on(output_gradient),
                          .result = on(result),
                          .width = output.size(1),
                          .is_gated = activation == Activation::swiglu},
              tiles_of(output));
  });
}

void launch_rope(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, float direction,
                 const LayerCache& cache, const Tensor& slots) {
  const Launcher on(qkv);
  dispatch_dtype(qkv, [&]<typename T>(T) {
    on.launch(Rope<T>{.qkv = on(qkv),
                      .rotation = on(rotation),
                      .slots = on(slots),
                      .cached_keys = on(cache.keys),
                      .cached_values = on(cache.values),
                      .heads = heads,
                      .direction = direction},
              {qkv.size(0)});
  });
}

}  // namespace

void matmul(const Tensor& left, const Tensor& right, const Tensor& out, Write write) {
  Tensor result = out;
  const int beta = write == Write::add ? 1 : 0;
  if (out.scalar_type() == left.scalar_type()) {
    result.addmm_(left, right, beta);
  } else {
    at::addmm_out(result, result, left, right, out.scalar_type(), beta);
  }
}

void linear(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& out) {
  Tensor result = out;
  if (bias.defined() && out.scalar_type() == input.scalar_type()) {
    at::addmm_out(result, bias, input, weight.t());
    return;
  }
  // cuBLASLt cannot add a bfloat16 bias to a float32 result.
  matmul(input, weight.t(), out, Write::replace);
  if (bias.defined()) result.add_(bias);
}

NormOutput add_norm(const Tensor& residual, const Tensor& delta, const Norm& norm) {
  const Launcher on(residual);
  const Tensor sum = delta.defined() ? at::empty_like(residual) : Tensor();
  const Tensor normed = at::empty(residual.sizes(), norm.weight.options());
  dispatch_dtype(normed, [&]<typename T>(T) {
    on.launch(AddNorm<T>{.residual = on(residual),
                         .delta = on(delta),
                         .weight = on(norm.weight),
                         .bias = on(norm.bias),
                         .sum = on(sum),
                         .normed = on(normed),
                         .width = residual.size(1),
                         .epsilon = norm.epsilon},
              {residual.size(0)});
  });
  return {sum.defined() ? sum : residual, normed};
}

Tensor add_norm_backward(const Tensor& normed_gradient, const Tensor& sum_gradient, const Tensor& sum,
                         const Norm& norm, const NormGradients& gradients) {
  const Launcher on(sum);
  // Launch as many blocks as can be resident at once, given the kernel's register use.
  const int64_t blocks = std::min(sum.size(0), 5 * multiprocessors);
  const auto partials_for = [&](const Tensor& gradient) {
    return gradient.defined() ? at::zeros({blocks, sum.size(1)}, sum.options()) : Tensor();
  };
  const Tensor weight_partials = partials_for(gradients.weight);
  const Tensor bias_partials = partials_for(gradients.bias);
  Tensor result = at::empty_like(sum);
  dispatch_dtype(normed_gradient, [&]<typename T>(T) {
    on.launch(AddNormBackward<T>{.normed_gradient = on(normed_gradient),
                                 .residual_gradient = on(sum_gradient),
                                 .sum = on(sum),
                                 .weight = on(norm.weight),
                                 .sum_gradient = on(result),
                                 .weight_partials = on(weight_partials),
                                 .bias_partials = on(bias_partials),
                                 .tokens = sum.size(0),
                                 .width = sum.size(1),
                                 .epsilon = norm.epsilon,
                                 .is_centred = norm.bias.defined()},
              {blocks});
  });
  if (weight_partials.defined()) gradients.weight.add_(weight_partials.sum(0));
  if (bias_partials.defined()) gradients.bias.add_(bias_partials.sum(0));
  return result;
}

Tensor activate(Activation activation, const Tensor& input) {
  const int64_t width = activation == Activation::swiglu ? input.size(1) / 2 : input.size(1);
  Tensor output = at::empty({input.size(0), width}, input.options());
  launch_activation(activation, input, {}, output);
  return output;
}

Tensor activate_backward(Activation activation, const Tensor& output_gradient, const Tensor& input) {
  Tensor input_gradient = at::empty_like(input);
  launch_activation(activation, input, output_gradient, input_gradient);
  return input_gradient;
}

void rope_and_store(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, const LayerCache& cache,
                    const Tensor& slots) {
  launch_rope(qkv, heads, rotation, 1, cache, slots);
}

void rope_backward(const Tensor& qkv_gradient, AttentionShape heads, const Tensor& rotation) {
  launch_rope(qkv_gradient, heads, rotation, -1, {}, {});
}

Tensor dropout(const Tensor& input, const Tensor& keys, int64_t site, float probability) {
  const Launcher on(input);
  const auto threshold = static_cast<uint64_t>(std::ceil(probability * 0x1p32));
  Tensor output = at::empty_like(input);
  dispatch_dtype(input, [&]<typename T>(T) {
    on.launch(Dropout<T>{.input = on(input),
                         .keys = on(keys),
                         .output = on(output),
                         .width = input.size(1),
                         .site = site,
                         .threshold = threshold,
                         .keep_probability = 1 - probability},
              tiles_of(input));
  });
  return output;
}

}  // namespace burnish::ops::cuda
