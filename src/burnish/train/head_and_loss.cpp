#include "burnish/train/head_and_loss.h"

#include <ATen/core/grad_mode.h>

namespace burnish {
namespace {

/// Adds a chunk's loss to `total`, and returns its gradients times `scale`. The gradient of an output that it
/// ignores is absent.
TokenOutputs differentiate(const Loss& loss, TokenOutputs outputs, const LossChunk& chunk,
                           const Tensor& total, double scale) {
  const at::AutoGradMode with_gradients(true);
  for (const auto field : token_output_fields) {
    if ((outputs.*field).defined()) outputs.*field = (outputs.*field).detach().requires_grad_();
  }
  const Tensor value = loss.compute(outputs, chunk);
  if (value.requires_grad()) (scale == 1 ? value : value * scale).backward();
  total.add_(value.detach());
  for (const auto field : token_output_fields) {
    if (const Tensor leaf = outputs.*field; leaf.defined())
      outputs.*field = leaf.grad().defined() ? leaf.grad().contiguous() : Tensor();
  }
  return outputs;
}

TokenOutputs token_outputs(const ops::TokenScores& scores, const Tensor& values) {
  return {scores.log_probs, scores.entropy, scores.is_argmax, values, scores.divergence};
}

}  // namespace

HeadAndLoss::HeadAndLoss(const Model& model, const Batch& batch, const Tensor& hidden, const Tensor& targets,
                         const Loss& loss, const LossChunk& chunk, int64_t chunk_tokens)
    : loss_(loss),
      chunk_(chunk),
      heads_(model.heads()),
      context_(model.context(batch)),
      inputs_(heads_.language(context_, hidden)) {
  inputs_.targets = targets;
  inputs_.temperature = loss.temperature;
  inputs_.chunk_tokens = chunk_tokens;
  if (!loss.teacher_logits) return;
  inputs_.teacher_logits = [&](int64_t first, const Tensor& out) {
    loss.teacher_logits(chunk.outputs.first + first, out);
  };
  inputs_.beta = loss.teacher_beta;
  inputs_.chunk_tokens = std::max<int64_t>(chunk_tokens / 2, 1);  // Two models' logits share the memory.
}

Tensor HeadAndLoss::values() const {
  return heads_.has_values() ? heads_.values(context_, inputs_.hidden) : Tensor();
}

TokenOutputs HeadAndLoss::outputs() const {
  if (!inputs_.targets.defined()) return {.values = values()};
  return token_outputs(ops::head_scores(context_.backend, inputs_), values());
}

HeadAndLoss::Result HeadAndLoss::forward() const {
  Result result{outputs()};
  if (loss_.compute) result.loss = loss_.compute(result.outputs, chunk_);
  return result;
}

HeadAndLoss::Result HeadAndLoss::forward_backward() const {
  const Tensor& hidden = inputs_.hidden;
  const double scale = context_.weights.loss_scale;
  // A per-token loss is differentiated inside the fused head, as each piece of the logits is computed. Any
  // other needs all the outputs first.
  const bool is_fused = loss_.per_token && inputs_.targets.defined();
  Result result{.outputs = is_fused ? TokenOutputs{.values = values()} : outputs(),
                .loss = hidden.new_zeros({}, at::kFloat)};
  const Tensor values = result.outputs.values;
  TokenOutputs gradients = is_fused
                               ? TokenOutputs{.values = values.defined() ? at::zeros_like(values) : Tensor()}
                               : differentiate(loss_, result.outputs, chunk_, result.loss, scale);

  const ops::ChunkGradients piece_gradients = [&](int64_t first, const ops::TokenScores& scores) {
    const Range piece{first, first + scores.log_probs.size(0)};
    if (!is_fused)
      return ops::ScoreGradients{piece.of(gradients.log_probs), piece.of(gradients.entropy),
                                 piece.of(gradients.divergence)};
    const TokenOutputs found =
        differentiate(loss_, token_outputs(scores, piece.of(values)),
                      {.outputs = piece.shifted(chunk_.outputs.first)}, result.loss, scale);
    if (found.values.defined()) piece.of(gradients.values).copy_(found.values);
    return ops::ScoreGradients{found.log_probs, found.entropy, found.divergence};
  };
  if (inputs_.targets.defined()) {
    const ops::HeadBackward head = heads_.language_backward(context_, inputs_, piece_gradients);
    result.outputs = token_outputs(head.scores, values);
    result.hidden_gradient = head.hidden_gradient;
  }
  if (gradients.values.defined()) {
    const Tensor from_values = heads_.values_backward(context_, hidden, gradients.values);
    result.hidden_gradient =
        (result.hidden_gradient.defined() ? from_values + result.hidden_gradient : from_values)
            .to(hidden.scalar_type());
  }
  return result;
}

}  // namespace burnish
