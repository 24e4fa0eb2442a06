// The operators that work on rows of logits: the language-model head and the sampler.

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {
namespace {

HeadArguments arguments_of(const Tensor& logits, const Tensor& targets, float temperature,
                           const RowScores& rows) {
  return {.vocabulary = logits.size(1),
          .temperature = temperature,
          .logits = pointer(logits),
          .targets = pointer<int64_t>(targets),
          .log_probs = pointer(rows.scores.log_probs),
          .entropy = pointer(rows.scores.entropy),
          .is_argmax = pointer(rows.scores.is_argmax),
          .log_sum_exp = pointer(rows.log_sum_exp)};
}

}  // namespace

RowScores score_logits(const Tensor& logits, const Tensor& targets, float temperature) {
  require_within("A token id", targets, logits.size(1));
  const auto column = [&] { return logits.new_empty(targets.sizes()); };
  RowScores rows{{column(), column(), column()}, column()};
  launch(kernels().score_logits, arguments_of(logits, targets, temperature, rows), logits.size(0),
         logits.size(1));
  return rows;
}

void logit_gradients(const Tensor& logits, const Tensor& targets, float temperature, const RowScores& scores,
                     const ScoreGradients& gradients, const Tensor& out) {
  HeadArguments task = arguments_of(logits, targets, temperature, scores);
  task.grad_log_prob = pointer(gradients.log_probs);
  task.grad_entropy = pointer(gradients.entropy);
  task.grad_logits = array(out);
  launch(kernels().logit_gradients, task, logits.size(0), logits.size(1));
}

SamplerOutput sample(const SamplerInputs& inputs, const SamplingParams& rule) {
  SamplerOutput sampled{at::empty_like(inputs.keys), inputs.logits.new_empty(inputs.keys.sizes())};
  const SamplerArguments task{.vocabulary = inputs.logits.size(1),
                              .temperature = rule.temperature,
                              .top_k = rule.top_k,
                              .top_p = rule.top_p,
                              .min_p = rule.min_p,
                              .repetition_penalty = rule.repetition_penalty,
                              .logits = pointer(inputs.logits),
                              .keys = pointer<int64_t>(inputs.keys),
                              .positions = pointer<int64_t>(inputs.positions),
                              .seen = pointer<bool>(inputs.seen),
                              .tokens = pointer<int64_t>(sampled.tokens),
                              .log_probs = pointer(sampled.log_probs)};
  for_rows(inputs.logits.size(0), task.vocabulary, [&](Range rows) {
    kernels().sample(task, rows, static_cast<float*>(scratch(2 * task.vocabulary)));
  });
  return sampled;
}

}  // namespace burnish::ops::cpu
