#include "burnish/train/readout.h"

#include <ATen/core/grad_mode.h>

namespace burnish {
namespace {

/// Adds a part's loss into `total`, and returns its gradients. That by a score which it ignores is absent.
Scores differentiate(const Objective& objective, Scores scores, const Part& part, const Tensor& total) {
  const at::AutoGradMode with_gradients(true);
  for (const auto field : score_fields) {
    if ((scores.*field).defined()) scores.*field = (scores.*field).detach().requires_grad_();
  }
  const Tensor loss = objective.loss(scores, part);
  loss.backward();
  total.add_(loss.detach());
  for (const auto field : score_fields) {
    if (const Tensor leaf = scores.*field; leaf.defined()) {
      scores.*field = leaf.grad().defined() ? leaf.grad().contiguous() : Tensor();
    }
  }
  return scores;
}

}  // namespace

HeadReadout::HeadReadout(const Model& model, const Batch& batch, const Tensor& state, const Tensor& targets,
                         float temperature, int64_t chunk_tokens)
    : heads_(model.heads()),
      context_(model.context(batch)),
      inputs_{state, targets.defined() ? model.weights().compute(heads_.language()) : Tensor(), targets,
              temperature, chunk_tokens} {}

Tensor HeadReadout::values() const {
  return heads_.has_values() ? heads_.values(context_, inputs_.hidden) : Tensor();
}

Scores HeadReadout::score() const {
  if (!inputs_.weight.defined()) return {.values = values()};
  const ops::TokenScores scores = ops::head_scores(context_.backend, inputs_);
  return {scores.log_probs, scores.entropy, scores.is_top, values()};
}

HeadReadout::Learned HeadReadout::learn(const Objective& objective, const Part& part) const {
  const Tensor& state = inputs_.hidden;
  const bool in_chunks = objective.per_token && inputs_.weight.defined();
  Learned learned{.scores = in_chunks ? Scores{.values = values()} : score(),
                  .loss = state.new_zeros({}, at::kFloat)};
  const Tensor values = learned.scores.values;
  Scores gradients = in_chunks ? Scores{.values = values.defined() ? at::zeros_like(values) : Tensor()}
                               : differentiate(objective, learned.scores, part, learned.loss);

  const ops::ChunkGradients chunk_gradients = [&](int64_t first, const ops::TokenScores& scores) {
    const Range chunk{first, first + scores.log_probs.size(0)};
    if (!in_chunks) return ops::ScoreGradients{chunk.of(gradients.log_probs), chunk.of(gradients.entropy)};
    const Part own{.outputs = {part.outputs.first + chunk.first, part.outputs.first + chunk.end}};
    const Scores found = differentiate(
        objective, {scores.log_probs, scores.entropy, scores.is_top, chunk.of(values)}, own, learned.loss);
    if (found.values.defined()) chunk.of(gradients.values).copy_(found.values);
    return ops::ScoreGradients{found.log_probs, found.entropy};
  };
  if (inputs_.weight.defined()) {
    const ops::HeadBackward head = ops::head_backward(context_.backend, inputs_, chunk_gradients,
                                                      context_.weights.gradient(heads_.language()));
    learned.scores = {head.scores.log_probs, head.scores.entropy, head.scores.is_top, values};
    learned.state_gradient = head.hidden_gradient;
  }
  if (gradients.values.defined()) {
    const Tensor through_values = heads_.values_backward(context_, state, gradients.values);
    learned.state_gradient =
        (learned.state_gradient.defined() ? through_values + learned.state_gradient : through_values)
            .to(state.scalar_type());
  }
  return learned;
}

}  // namespace burnish
