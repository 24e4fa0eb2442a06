// The operators of the language-model head and the optimizer.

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
  const auto moment_of = [&](const ops::Moment& moment) {
    if (!moment.scales.defined()) return Moment{.values = on(moment.values)};
    return Moment{.codes = on(moment.values), .scales = on(moment.scales), .map = on(moment.map)};
  };
  const bool has_master = buffers.master.scalar_type() == at::kFloat;
  const Tensor master = has_master ? buffers.master : Tensor();
  on.launch(AdamW{.master = on(master),
                  .compute = on(has_master ? buffers.compute : buffers.master),
                  .gradient = on(buffers.gradient),
                  .first = moment_of(buffers.first),
                  .second = moment_of(buffers.second),
                  .size = buffers.master.numel(),
                  .factors = step.factors()},
            {divide_up(buffers.master.numel(), tile_size)});
}

}  // namespace burnish::ops::cuda
