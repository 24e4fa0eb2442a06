#include "burnish/model/dora.h"

#include <c10/core/InferenceMode.h>

#include "burnish/ops/dropout.h"

namespace burnish {
namespace {

/// 1 / ‖W + scale * BA‖ for each row, in float32. It expands the square, and so never forms that matrix.
Tensor inverse_norms(const BlockContext& context, const Dora& dora) {
  const Weights& weights = context.weights;
  const Linear::Adapters& adapter = dora.adapted.adapters.front();
  const Matrix matrix = weights.matrix(dora.base.pieces.front().weight);
  const auto* quantized = std::get_if<ops::QuantizedMatrix>(&matrix);
  const Tensor base =
      quantized ? ops::dequantize(context.backend, *quantized, weights.dtype()) : std::get<Tensor>(matrix);
  const Tensor down = weights.compute(adapter.down);
  const Tensor up = weights.compute(adapter.up).to(at::kFloat) * adapter.scale;
  const Tensor crossed = at::empty_like(up);
  const Tensor gram = up.new_empty({adapter.rank, adapter.rank});
  ops::matmul(context.backend, base, down.t(), crossed, ops::Write::replace);
  ops::matmul(context.backend, down, down.t(), gram, ops::Write::replace);
  const Tensor added = (at::addmm(crossed, up, gram, /*beta=*/2) * up).sum(1);
  return (at::linalg_vector_norm(base, 2, 1, /*keepdim=*/false, at::kFloat).square() + added).rsqrt();
}

/// magnitude / ‖W'‖. Decode steps reuse the result of the prefill, since no weight changes between them.
Tensor row_scales(const BlockContext& context, const Dora& dora) {
  const std::optional<Paging>& paging = context.batch.paging;
  Tensor& kept = context.weights.dora_scales[dora.magnitude.index];
  if (paging && paging->table && kept.defined()) return kept;
  Tensor scales = context.weights.compute(dora.magnitude) * inverse_norms(context, dora);
  if (!paging) return scales;
  // A captured decode step reads the kept tensor, so that must stay where it is, and be writable in any mode.
  const c10::InferenceMode ordinary_tensors(false);
  kept = kept.defined() ? kept.copy_(scales) : scales.clone();
  return scales;
}

bool drops(const Dora& dora, const Tensor& keys) {
  return dora.dropout > 0 && keys.defined();
}

Tensor dropped(const BlockContext& context, const Dora& dora, const Tensor& values, const Tensor& keys) {
  return drops(dora, keys) ? ops::dropout(context.backend, values, keys, dora.dropout_site, dora.dropout)
                           : values;
}

Tensor scaled(const Tensor& gradient, const Tensor& scales) {
  return gradient.clone(at::MemoryFormat::Contiguous).mul_(scales);
}

}  // namespace

Tensor Dora::forward(const BlockContext& context, const Tensor& input, const Tensor& keys) const {
  const Tensor kept = dropped(context, *this, input, keys);
  Tensor output = adapted.forward(context, kept, {}).mul_(row_scales(context, *this));
  if (drops(*this, keys)) output.add_(base.forward(context, input - kept, {}));
  return bias ? output.add_(context.weights.compute(bias)) : output;
}

Tensor Dora::input_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& keys) const {
  Tensor of_kept = adapted.input_gradient(context, scaled(gradient, row_scales(context, *this)), {});
  if (!drops(*this, keys)) return of_kept;
  const Tensor of_base = base.input_gradient(context, gradient, {});
  return dropped(context, *this, of_kept.sub_(of_base), keys).add_(of_base);
}

void Dora::weight_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& input,
                           const Tensor& keys) const {
  const Tensor kept = dropped(context, *this, input, keys);
  const Tensor inverse = inverse_norms(context, *this);
  adapted.weight_gradient(context, scaled(gradient, context.weights.compute(magnitude) * inverse), kept, {});
  if (const Tensor sum = context.weights.gradient(magnitude); sum.defined())
    sum.addcmul_(adapted.forward(context, kept, {}).to(at::kFloat).mul_(gradient).sum(0), inverse);
}

}  // namespace burnish
