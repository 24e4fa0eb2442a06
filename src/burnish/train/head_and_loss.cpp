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
  (scale == 1 ? value : value * scale).backward();
  total.add_(value.detach());
  for (const auto field : token_output_fields) {
    if (const Tensor leaf = outputs.*field; leaf.defined())
      outputs.*field = leaf.grad().defined() ? leaf.grad().contiguous() : Tensor();
  }
  return outputs;
}

}  // namespace

HeadAndLoss::HeadAndLoss(const Model& model, const Batch& batch, const Tensor& hidden, const Tensor& targets,
                         float temperature, int64_t chunk_tokens)
    : heads_(model.heads()), context_(model.context(batch)), inputs_(heads_.language(context_, hidden)) {
  inputs_.targets = targets;
  inputs_.temperature = temperature;
  inputs_.chunk_tokens = chunk_tokens;
}

Tensor HeadAndLoss::values() const {
  return heads_.has_values() ? heads_.values(context_, inputs_.hidden) : Tensor();
}

TokenOutputs HeadAndLoss::outputs() const {
  if (!inputs_.targets.defined()) return {.values = values()};
  const ops::TokenScores scores = ops::head_scores(context_.backend, inputs_);
  return {scores.log_probs, scores.entropy, scores.is_argmax, values()};
}

HeadAndLoss::Result HeadAndLoss::forward(const Loss& loss, const LossChunk& chunk) const {
  Result result{outputs()};
  if (loss.compute) result.loss = loss.compute(result.outputs, chunk);
  return result;
}

HeadAndLoss::Result HeadAndLoss::forward_backward(const Loss& loss, const LossChunk& chunk) const {
  const Tensor& hidden = inputs_.hidden;
  const double scale = context_.weights.loss_scale;
  // A per-token loss is differentiated inside the fused head, as each piece of the logits is computed. Any
  // other needs all the outputs first.
  const bool is_fused = loss.per_token && inputs_.targets.defined();
  Result result{.outputs = is_fused ? TokenOutputs{.values = values()} : outputs(),
                .loss = hidden.new_zeros({}, at::kFloat)};
  const Tensor values = result.outputs.values;
  TokenOutputs gradients = is_fused
                               ? TokenOutputs{.values = values.defined() ? at::zeros_like(values) : Tensor()}
                               : differentiate(loss, result.outputs, chunk, result.loss, scale);

  const ops::ChunkGradients piece_gradients = [&](int64_t first, const ops::TokenScores& scores) {
    const Range piece{first, first + scores.log_probs.size(0)};
    if (!is_fused) return ops::ScoreGradients{piece.of(gradients.log_probs), piece.of(gradients.entropy)};
    const TokenOutputs found =
        differentiate(loss, {scores.log_probs, scores.entropy, scores.is_argmax, piece.of(values)},
                      {.outputs = piece.shifted(chunk.outputs.first)}, result.loss, scale);
    if (found.values.defined()) piece.of(gradients.values).copy_(found.values);
    return ops::ScoreGradients{found.log_probs, found.entropy};
  };
  if (inputs_.targets.defined()) {
    const ops::HeadBackward head = heads_.language_backward(context_, inputs_, piece_gradients);
    result.outputs = {head.scores.log_probs, head.scores.entropy, head.scores.is_argmax, values};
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
