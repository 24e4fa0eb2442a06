// The decoder operators that process each token independently.

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {
namespace {

NormArguments arguments_of(const Norm& norm) {
  return {norm.weight.numel(), norm.epsilon, norm.weight_offset, array(norm.weight), array(norm.bias)};
}

QkNormArguments arguments_of(const QkNorm& norm, AttentionShape heads, const Tensor& qkv,
                             const Tensor& unnormed) {
  return {heads, arguments_of(norm.query), arguments_of(norm.key), array(qkv), array(unnormed)};
}

RopeArguments rope_arguments(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, float direction,
                             const LayerCache& cache = {}, const Tensor& slots = {}) {
  if (slots.defined()) require_within("A cache slot", slots, cache.keys.size(0) * page_tokens);
  return {heads,     array(qkv),        pointer(rotation),   rotation.defined() ? rotation.size(1) : 0,
          direction, array(cache.keys), array(cache.values), pointer<int64_t>(slots)};
}

void run_activation(Activation activation, const ActivationArguments& task, const Tensor& input) {
  const auto gated = activation == Activation::geglu ? kernels().geglu : kernels().swiglu;
  launch(is_gated(activation) ? gated : kernels().gelu, task, input.size(0), input.size(1));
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
  const int64_t width = is_gated(activation) ? input.size(1) / 2 : input.size(1);
  Tensor output = input.new_empty({input.size(0), width});
  run_activation(activation, {width, array(input), array(output)}, input);
  return output;
}

Tensor activate_backward(Activation activation, const Tensor& output_gradient, const Tensor& input,
                         const Tensor& output) {
  Tensor input_gradient = at::empty_like(input);
  run_activation(
      activation,
      {output_gradient.size(1), array(input), array(output), array(output_gradient), array(input_gradient)},
      input);
  return input_gradient;
}

void rope_and_store(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, const LayerCache& cache,
                    const Tensor& slots) {
  launch(kernels().rope_and_store, rope_arguments(qkv, heads, rotation, 1, cache, slots), qkv.size(0),
         qkv.size(1));
}

void rope_backward(const Tensor& qkv_gradient, AttentionShape heads, const Tensor& rotation) {
  launch(kernels().rope_and_store, rope_arguments(qkv_gradient, heads, rotation, -1), qkv_gradient.size(0),
         qkv_gradient.size(1));
}

Tensor qk_norm_rope_and_store(const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                              const Tensor& rotation, const LayerCache& cache, const Tensor& slots) {
  Tensor unnormed = qkv.new_empty({qkv.size(0), heads.query_width() + heads.key_width()});
  const QkNormArguments norms = arguments_of(norm, heads, qkv, unnormed);
  const RopeArguments rope = rope_arguments(qkv, heads, rotation, 1, cache, slots);
  for_rows(qkv.size(0), qkv.size(1), [&](Range rows) {
    for (int64_t row = rows.first; row < rows.last; ++row) {
      kernels().qk_norm(norms, row);
      kernels().rope_and_store(rope, {row, row + 1});
    }
  });
  return unnormed;
}

void qk_norm_rope_backward(const Tensor& qkv_gradient, const Tensor& unnormed, AttentionShape heads,
                           const QkNorm& norm, const Tensor& rotation, const QkNormGradients& gradients) {
  constexpr int64_t block_rows = 8;
  const int64_t tokens = qkv_gradient.size(0);
  const bool is_trained = gradients.query.defined() || gradients.key.defined();
  const Tensor totals =
      is_trained ? unnormed.new_zeros({divide_up(tokens, block_rows), 2, heads.head_dim}, at::kFloat)
                 : Tensor();
  const QkNormArguments norms = arguments_of(norm, heads, qkv_gradient, unnormed);
  const RopeArguments rope = rope_arguments(qkv_gradient, heads, rotation, -1);
  for_blocks(tokens, block_rows, heads.qkv_width(), [&](int64_t block, Range rows) {
    float* const block_totals = is_trained ? pointer(totals) + block * 2 * heads.head_dim : nullptr;
    for (int64_t row = rows.first; row < rows.last; ++row) {
      kernels().rope_and_store(rope, {row, row + 1});
      kernels().qk_norm_backward(norms, row, block_totals);
    }
  });
  if (gradients.query.defined()) gradients.query.add_(totals.select(1, 0).sum(0));
  if (gradients.key.defined()) gradients.key.add_(totals.select(1, 1).sum(0));
}

Tensor dropout(const Tensor& input, const Tensor& keys, int64_t site, float probability) {
  Tensor output = at::empty_like(input);
  launch(kernels().dropout,
         {input.size(1), array(input), array(output), pointer<int64_t>(keys), site, probability},
         input.size(0), input.size(1));
  return output;
}

}  // namespace burnish::ops::cpu
