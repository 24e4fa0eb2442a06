// The operators of the language-model head and the optimizer.

#include <cmath>

#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops::cuda {

RowScores score_logits(const Tensor& logits, const Tensor& targets, float temperature) {
  const Launcher on(logits);
  const auto column = [&] { return empty_floats({logits.size(0)}, logits); };
  RowScores rows = {{column(), column(), column()}, column()};
  on.launch(ScoreLogits{.logits = on(logits),
                        .targets = on(targets),
                        .log_probs = on(rows.scores.log_probs),
                        .entropy = on(rows.scores.entropy),
                        .is_argmax = on(rows.scores.is_argmax),
                        .log_sum_exp = on(rows.log_sum_exp),
                        .vocabulary = logits.size(1),
                        .temperature = temperature},
            {logits.size(0)});
  return rows;
}

void logit_gradients(const Tensor& logits, const Tensor& targets, float temperature, const RowScores& scores,
                     const ScoreGradients& gradients, const Tensor& out) {
  const Launcher on(logits);
  dispatch_dtype(out, [&]<typename T>(T) {
    on.launch(LogitGradients<T>{.logits = on(logits),
                                .targets = on(targets),
                                .log_sum_exp = on(scores.log_sum_exp),
                                .entropy = on(scores.scores.entropy),
                                .log_prob_gradients = on(gradients.log_probs),
                                .entropy_gradients = on(gradients.entropy),
                                .out = on(out),
                                .vocabulary = logits.size(1),
                                .temperature = temperature},
              tiles_of(logits));
  });
}

Tensor sum_of_squares(const Tensor& values) {
  const Launcher on(values);
  const int64_t blocks = std::min(divide_up(values.numel(), tile_size), 32 * multiprocessors);
  const Tensor partials = empty_floats({blocks}, values);
  on.launch(SumOfSquares{.values = on(values), .partials = on(partials), .size = values.numel()}, {blocks});
  return partials.sum();
}

void adamw(const AdamBuffers& buffers, const AdamStep& step) {
  const Launcher on(buffers.master);
  on.launch(AdamW{.master = on(buffers.master),
                  .compute = on(buffers.compute),
                  .gradient = on(buffers.gradient),
                  .first_moment = on(buffers.first_moment),
                  .second_moment = on(buffers.second_moment),
                  .size = buffers.master.numel(),
                  .gradient_scale = static_cast<float>(step.gradient_scale),
                  .decay = static_cast<float>(1 - step.learning_rate * step.weight_decay),
                  .one_minus_beta1 = static_cast<float>(1 - step.beta1),
                  .beta2 = static_cast<float>(step.beta2),
                  .one_minus_beta2 = static_cast<float>(1 - step.beta2),
                  .step_size = static_cast<float>(step.learning_rate / step.correction(step.beta1)),
                  .second_correction_root = static_cast<float>(std::sqrt(step.correction(step.beta2))),
                  .epsilon = static_cast<float>(step.epsilon)},
            {divide_up(buffers.master.numel(), tile_size)});
}

}  // namespace burnish::ops::cuda
