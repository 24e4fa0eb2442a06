#include "burnish/ops/head.h"

#include "burnish/ops/dispatch.h"
#include "burnish/ops/divergence.h"
#include "burnish/ops/matmul.h"

namespace burnish::ops {
namespace plain {

RowScores score_logits(const Tensor& logits, const Tensor& targets, float temperature) {
  const Tensor scaled = logits / temperature;
  const Tensor log_probs = scaled.log_softmax(1);
  const auto at_targets = [&](const Tensor& rows) { return rows.gather(1, targets.unsqueeze(1)).squeeze(1); };
  return {{.log_probs = at_targets(log_probs),
           .entropy = -(log_probs.exp() * log_probs).sum(1),
           .is_argmax = (at_targets(logits) >= logits.amax(1)).to(at::kFloat)},
          scaled.logsumexp(1)};
}

void logit_gradients(const Tensor& logits, const Tensor& targets, float temperature, const RowScores& rows,
                     const ScoreGradients& gradients, const Tensor& out) {
  const Tensor log_probs = (logits / temperature).log_softmax(1);
  const Tensor grad_log_probs = gradients.log_probs.unsqueeze(1);
  Tensor factor = grad_log_probs;
  if (gradients.entropy.defined()) {
    factor = factor + gradients.entropy.unsqueeze(1) * (log_probs + rows.scores.entropy.unsqueeze(1));
  }
  out.copy_(
      (-factor * log_probs.exp()).scatter_add_(1, targets.unsqueeze(1), grad_log_probs).div_(temperature));
}

}  // namespace plain

namespace {

/// A chunk of tokens whose logits are in memory at the same time.
struct Chunk {
  int64_t first = 0;
  Tensor hidden;
  Tensor targets;
  Tensor logits;
  RowScores rows;
  Tensor divergence_slopes;  ///< The derivative of each token's divergence by its logits.
};

void check_head(const HeadInputs& inputs) {
  if (inputs.weight.defined()) {
    const at::ScalarType dtype = compute_dtype("The head's weight", inputs.weight);
    require(inputs.weight.dim() == 2, "The head needs its whole weight matrix, but has {}.",
            inputs.weight.sizes());
    check_tensor("The head's input", inputs.hidden, {inputs.hidden.size(0), inputs.weight.size(1)}, dtype);
  }
  check_tensor("The head's targets", inputs.targets, {inputs.hidden.size(0)}, at::kLong);
  require(inputs.temperature > 0 && inputs.chunk_tokens > 0,
          "The head needs a positive temperature and chunk size, but has {} and {}.", inputs.temperature,
          inputs.chunk_tokens);
}

/// Scores each chunk in turn and hands it to `visit`, which may overwrite its logits.
TokenScores score_chunks(Backend backend, const HeadInputs& inputs,
                         const std::function<void(const Chunk&)>& visit) {
  const int64_t tokens = inputs.hidden.size(0);
  const Tensor buffer =
      inputs.hidden.new_empty({std::min(tokens, inputs.chunk_tokens), inputs.vocabulary()}, at::kFloat);
  TokenScores all{buffer.new_empty({tokens}), buffer.new_empty({tokens}), buffer.new_empty({tokens})};
  const Tensor teacher_buffer = inputs.teacher_logits ? at::empty_like(buffer) : Tensor();
  if (inputs.teacher_logits) all.divergence = buffer.new_empty({tokens});
  for (int64_t first = 0; first < tokens; first += inputs.chunk_tokens) {
    const int64_t count = std::min(inputs.chunk_tokens, tokens - first);
    Chunk chunk{first, inputs.hidden.narrow(0, first, count), inputs.targets.narrow(0, first, count),
                buffer.narrow(0, 0, count)};
    head_logits(backend, inputs, chunk.hidden, chunk.logits);
    chunk.rows = dispatch(backend, plain::score_logits, cpu::score_logits, cuda::score_logits)(
        chunk.logits, chunk.targets, inputs.temperature);
    all.log_probs.narrow(0, first, count).copy_(chunk.rows.scores.log_probs);
    all.entropy.narrow(0, first, count).copy_(chunk.rows.scores.entropy);
    all.is_argmax.narrow(0, first, count).copy_(chunk.rows.scores.is_argmax);
    if (inputs.teacher_logits) {
      chunk.divergence_slopes = teacher_buffer.narrow(0, 0, count);
      inputs.teacher_logits(first, chunk.divergence_slopes);
      chunk.rows.scores.divergence =
          divergence(chunk.logits, chunk.divergence_slopes, inputs.temperature, inputs.beta);
      all.divergence.narrow(0, first, count).copy_(chunk.rows.scores.divergence);
    }
    visit(chunk);
  }
  return all;
}

void write_logit_gradients(Backend backend, const Chunk& chunk, float temperature, ScoreGradients gradients,
                           Tensor& out) {
  if (gradients.divergence.defined()) {
    require(!gradients.log_probs.defined() && !gradients.entropy.defined(),
            "A loss on the divergence cannot also use the log-probabilities or the entropy.");
    at::mul_out(out, chunk.divergence_slopes, gradients.divergence.unsqueeze(1));
    return;
  }
  // Autograd may return expanded tensors, such as the gradient of a sum.
  gradients.log_probs = gradients.log_probs.defined() ? gradients.log_probs.contiguous()
                                                      : at::zeros_like(chunk.rows.log_sum_exp);
  if (gradients.entropy.defined()) gradients.entropy = gradients.entropy.contiguous();
  check_tensor("The gradient of the log-probabilities", gradients.log_probs, chunk.targets.sizes(),
               at::kFloat);
  check_optional_tensor("The gradient of the entropy", gradients.entropy, chunk.targets.sizes(), at::kFloat);
  dispatch(backend, plain::logit_gradients, cpu::logit_gradients, cuda::logit_gradients)(
      chunk.logits, chunk.targets, temperature, chunk.rows, gradients, out);
}

/// Returns the gradient with respect to a chunk's logits before their scale and cap, in the compute dtype. In
/// float32 it overwrites the logits.
Tensor logits_backward(Backend backend, const Chunk& chunk, const HeadInputs& inputs,
                       const ScoreGradients& gradients) {
  const Tensor cap_slope = inputs.cap > 0 ? (chunk.logits / inputs.cap).square_().neg_().add_(1) : Tensor();
  Tensor out =
      chunk.hidden.scalar_type() == at::kFloat ? chunk.logits : chunk.hidden.new_empty(chunk.logits.sizes());
  write_logit_gradients(backend, chunk, inputs.temperature, gradients, out);
  if (cap_slope.defined()) out.mul_(cap_slope);
  return inputs.scale == 1 ? out : out.mul_(inputs.scale);
}

}  // namespace

void head_logits(Backend backend, const HeadInputs& inputs, const Tensor& hidden, const Tensor& out) {
  if (inputs.weight.defined()) {
    linear(backend, hidden, inputs.weight, inputs.bias, out);
  } else {
    out.copy_(hidden);
  }
  if (inputs.cap > 0) {
    out.mul_(inputs.scale / inputs.cap).tanh_().mul_(inputs.cap);
  } else if (inputs.scale != 1) {
    out.mul_(inputs.scale);
  }
}

TokenScores head_scores(Backend backend, const HeadInputs& inputs) {
  check_head(inputs);
  return score_chunks(backend, inputs, [](const Chunk&) {});
}

HeadBackward head_backward(Backend backend, const HeadInputs& inputs, const ChunkGradients& gradients,
                           const Tensor& weight_gradient, const Tensor& bias_gradient) {
  check_head(inputs);
  if (weight_gradient.defined())
    check_tensor("The head's weight gradient", weight_gradient, inputs.weight.sizes(), at::kFloat);
  const Tensor hidden_gradient = at::empty_like(inputs.hidden);
  const TokenScores scores = score_chunks(backend, inputs, [&](const Chunk& chunk) {
    const Tensor grad_logits =
        logits_backward(backend, chunk, inputs, gradients(chunk.first, chunk.rows.scores));
    const Tensor rows = hidden_gradient.narrow(0, chunk.first, grad_logits.size(0));
    if (inputs.weight.defined()) {
      matmul(backend, grad_logits, inputs.weight, rows, Write::replace);
    } else {
      rows.copy_(grad_logits);
    }
    if (bias_gradient.defined()) bias_gradient.add_(grad_logits.sum(0, false, at::kFloat));
    if (weight_gradient.defined())
      matmul(backend, grad_logits.t(), chunk.hidden, weight_gradient, Write::add);
  });
  return {scores, hidden_gradient};
}

}  // namespace burnish::ops
