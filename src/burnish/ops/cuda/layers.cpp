// The operators of a decoder layer, except attention.

#include <algorithm>
#include <cmath>
#include <vector>

#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops::cuda {
namespace {

void launch_activation(Activation activation, const Tensor& input, const Tensor& output,
                       const Tensor& output_gradient = {}, const Tensor& input_gradient = {}) {
  const Launcher on(input);
  const Tensor& like_output = output.defined() ? output : output_gradient;
  dispatch_dtype(input, [&]<typename T>(T) {
    on.launch(Activate<T>{.input = on(input),
                          .output = on(output),
                          .output_gradient = on(output_gradient),
                          .input_gradient = on(input_gradient),
                          .width = like_output.size(1),
                          .is_gated = is_gated(activation),
                          .is_gelu = activation != Activation::swiglu},
              tiles_of(like_output));
  });
}

template <typename T>
Rope<T> rope_arguments(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, float direction,
                       const LayerCache& cache = {}, const Tensor& slots = {}) {
  const Launcher on(qkv);
  return {.qkv = on(qkv),
          .rotation = on(rotation),
          .slots = on(slots),
          .cached_keys = on(cache.keys),
          .cached_values = on(cache.values),
          .heads = heads,
          .rotation_width = rotation.defined() ? static_cast<int>(rotation.size(1)) : 0,
          .direction = direction};
}

template <typename T>
QkNormWeights<T> weights_of(const QkNorm& norm, const Launcher& on) {
  return {on(norm.query.weight), on(norm.key.weight),      norm.query.epsilon,
          norm.key.epsilon,      norm.query.weight_offset, norm.key.weight_offset};
}

/// Runs one cuBLAS product for each adapter.
void expand_with_cublas(const Tensor& low_rank, const Tensor& up, std::span<const LoraSlice> slices,
                        float scale, const Tensor& out) {
  const int64_t rank = up.size(1);
  for (int64_t adapter = 0; adapter < std::ssize(slices); ++adapter) {
    const LoraSlice slice = slices[adapter];
    const Tensor rows = up.narrow(0, slice.first_row, slice.columns);
    // The transpose of one column has a row stride of 1, which cuBLASLt refuses as a leading dimension.
    const Tensor right = rank == 1 ? rows.flatten().unsqueeze(0) : rows.t();
    out.narrow(1, slice.first_column, slice.columns)
        .addmm_(low_rank.narrow(1, adapter * rank, rank), right, /*beta=*/1, /*alpha=*/scale);
  }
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

void lora_expand(const Tensor& low_rank, const Tensor& up, std::span<const Range> columns, float scale,
                 const Tensor& out) {
  std::vector<LoraSlice> slices;
  int64_t rows = 0;
  int64_t widest = 0;
  for (const Range range : columns) {
    slices.push_back({.first_row = rows, .first_column = range.first, .columns = range.size()});
    rows += range.size();
    widest = std::max(widest, range.size());
  }
  // A decode step is bound by its number of launches. Larger batches are bound by memory, and cuBLAS's larger
  // tiles read the operands less often.
  constexpr int64_t max_fused_tokens = 512;
  const int64_t tokens = out.size(0);
  if (tokens > max_fused_tokens) return expand_with_cublas(low_rank, up, slices, scale, out);

  const Launcher on(out);
  dispatch_dtype(out, [&]<typename T>(T) {
    LoraExpand<T> kernel{.low_rank = on(low_rank),
                         .up = on(up),
                         .out = on(out),
                         .tokens = tokens,
                         .width = out.size(1),
                         .rank = up.size(1),
                         .scale = scale};
    std::copy(slices.begin(), slices.end(), kernel.slices);
    on.launch(kernel, {divide_up(tokens, lora_tile_tokens), divide_up(widest, lora_tile_columns),
                       std::ssize(slices)});
  });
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
                         .epsilon = norm.epsilon,
                         .weight_offset = norm.weight_offset},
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
                                 .weight_offset = norm.weight_offset,
                                 .is_centred = norm.bias.defined()},
              {blocks});
  });
  if (weight_partials.defined()) gradients.weight.add_(weight_partials.sum(0));
  if (bias_partials.defined()) gradients.bias.add_(bias_partials.sum(0));
  return result;
}

Tensor activate(Activation activation, const Tensor& input) {
  const int64_t width = is_gated(activation) ? input.size(1) / 2 : input.size(1);
  Tensor output = at::empty({input.size(0), width}, input.options());
  launch_activation(activation, input, output);
  return output;
}

Tensor activate_backward(Activation activation, const Tensor& output_gradient, const Tensor& input,
                         const Tensor& output) {
  Tensor input_gradient = at::empty_like(input);
  launch_activation(activation, input, output, output_gradient, input_gradient);
  return input_gradient;
}

void rope_and_store(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, const LayerCache& cache,
                    const Tensor& slots) {
  dispatch_dtype(qkv, [&]<typename T>(T) {
    Launcher(qkv).launch(rope_arguments<T>(qkv, heads, rotation, 1, cache, slots), {qkv.size(0)});
  });
}

void rope_backward(const Tensor& qkv_gradient, AttentionShape heads, const Tensor& rotation) {
  dispatch_dtype(qkv_gradient, [&]<typename T>(T) {
    Launcher(qkv_gradient)
        .launch(rope_arguments<T>(qkv_gradient, heads, rotation, -1), {qkv_gradient.size(0)});
  });
}

Tensor qk_norm_rope_and_store(const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                              const Tensor& rotation, const LayerCache& cache, const Tensor& slots) {
  const Launcher on(qkv);
  Tensor unnormed = qkv.new_empty({qkv.size(0), heads.query_width() + heads.key_width()});
  dispatch_dtype(qkv, [&]<typename T>(T) {
    on.launch(QkNormRope<T>{.rope = rope_arguments<T>(qkv, heads, rotation, 1, cache, slots),
                            .norm = weights_of<T>(norm, on),
                            .unnormed = on(unnormed)},
              {qkv.size(0)});
  });
  return unnormed;
}

void qk_norm_rope_backward(const Tensor& qkv_gradient, const Tensor& unnormed, AttentionShape heads,
                           const QkNorm& norm, const Tensor& rotation, const QkNormGradients& gradients) {
  const Launcher on(qkv_gradient);
  const int64_t tokens = qkv_gradient.size(0);
  // Launch as many blocks as can be resident at once, given the kernel's register use.
  const int64_t blocks = std::min(tokens, 4 * multiprocessors);
  const bool is_trained = gradients.query.defined() || gradients.key.defined();
  const Tensor partials =
      is_trained ? unnormed.new_zeros({blocks * block_warps, 2, heads.head_dim}, at::kFloat) : Tensor();
  dispatch_dtype(qkv_gradient, [&]<typename T>(T) {
    on.launch(QkNormRopeBackward<T>{.rope = rope_arguments<T>(qkv_gradient, heads, rotation, -1),
                                    .norm = weights_of<T>(norm, on),
                                    .unnormed = on(unnormed),
                                    .weight_partials = on(partials),
                                    .tokens = tokens},
              {blocks});
  });
  if (!is_trained) return;
  const Tensor totals = partials.sum(0);
  if (gradients.query.defined()) gradients.query.add_(totals[0]);
  if (gradients.key.defined()) gradients.key.add_(totals[1]);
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
