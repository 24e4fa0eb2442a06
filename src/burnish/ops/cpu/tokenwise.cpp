// The decoder operators that process each token independently.

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {
namespace {

NormArguments arguments_of(const Norm& norm) {
  return {norm.weight.numel(), norm.epsilon, array(norm.weight), array(norm.bias)};
}

Tensor run_activation(Activation activation, const Tensor& input, const Tensor& output_gradient) {
  const bool is_gated = activation == Activation::swiglu;
  const int64_t width = is_gated ? input.size(1) / 2 : input.size(1);
  Tensor result = input.new_empty({input.size(0), output_gradient.defined() ? input.size(1) : width});
  launch(is_gated ? kernels().swiglu : kernels().gelu,
         {width, array(input), array(output_gradient), array(result)}, input.size(0), input.size(1));
  return result;
}

}  // namespace

NormOutput add_norm(const Tensor& residual, const Tensor& delta, const Norm& norm) {
  NormOutput result{delta.defined() ? at::empty_like(residual) : residual,
                    norm.weight.new_empty(residual.sizes())};
  launch(kernels().add_norm,
         {arguments_of(norm), pointer(residual), array(delta), pointer(result.sum), array(result.normed)},
         residual.size(0), residual.size(1));
  return result;
}

Tensor add_norm_backward(const Tensor& normed_gradient, const Tensor& sum_gradient, const Tensor& sum,
                         const Norm& norm, const NormGradients& gradients) {
  constexpr int64_t block_rows = 32;
  const int64_t width = sum.size(1);
  const bool is_trained = gradients.weight.defined() || gradients.bias.defined();
  const Tensor totals = is_trained ? sum.new_zeros({divide_up(sum.size(0), block_rows), 2, width}) : Tensor();
  Tensor result = at::empty_like(sum);
  const NormBackward task{arguments_of(norm), array(normed_gradient), pointer(sum_gradient), pointer(sum),
                          pointer(result)};
  for_blocks(sum.size(0), block_rows, width, [&](int64_t block, Range rows) {
    kernels().add_norm_backward(task, rows, is_trained ? pointer(totals) + block * 2 * width : nullptr);
  });
  if (gradients.weight.defined()) gradients.weight.add_(totals.select(1, 0).sum(0));
  if (gradients.bias.defined()) gradients.bias.add_(totals.select(1, 1).sum(0));
  return result;
}

Tensor activate(Activation activation, const Tensor& input) {
  return run_activation(activation, input, {});
}

Tensor activate_backward(Activation activation, const Tensor& output_gradient, const Tensor& input) {
  return run_activation(activation, input, output_gradient);
}

void rope_and_store(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, const LayerCache& cache,
                    const Tensor& slots) {
  if (slots.defined()) require_within("A cache slot", slots, cache.keys.size(0) * page_tokens);
  launch(kernels().rope_and_store,
         {heads, array(qkv), pointer(rotation), 1, array(cache.keys), array(cache.values),
          pointer<int64_t>(slots)},
         qkv.size(0), qkv.size(1));
}

void rope_backward(const Tensor& qkv_gradient, AttentionShape heads, const Tensor& rotation) {
  launch(kernels().rope_and_store, {heads, array(qkv_gradient), pointer(rotation), -1}, qkv_gradient.size(0),
         qkv_gradient.size(1));
}

Tensor dropout(const Tensor& input, const Tensor& keys, int64_t site, float probability) {
  Tensor output = at::empty_like(input);
  launch(kernels().dropout,
         {input.size(1), array(input), array(output), pointer<int64_t>(keys), site, probability},
         input.size(0), input.size(1));
  return output;
}

}  // namespace burnish::ops::cpu
