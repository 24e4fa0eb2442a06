#include "burnish/algo/supervised.h"

#include <numeric>

#include "burnish/core/numbers.h"

namespace burnish {

SupervisedAlgorithm::Batches::Batches(const std::vector<Example>& examples, int64_t rows_in_batch)
    : batch_rows(rows_in_batch) {
  for (const Example& example : examples) {
    for (const Sequence& sequence : example.sequences)
      sequences.emplace_back(sequence).batch = static_cast<int32_t>(std::ssize(margins) / batch_rows);
    margins.push_back(example.margin);
  }
}

std::vector<float> SupervisedAlgorithm::Batches::row_weights(const std::vector<float>& counts) const {
  const int64_t rows = std::ssize(counts);
  const auto batches = static_cast<float>(divide_up(rows, batch_rows));
  std::vector<float> row_weights(rows);
  for (int64_t first = 0; first < rows; first += batch_rows) {
    const int64_t end = std::min(first + batch_rows, rows);
    const float total = std::accumulate(counts.begin() + first, counts.begin() + end, 0.0F);
    std::fill(row_weights.begin() + first, row_weights.begin() + end, 1 / (batches * std::max(total, 1.0F)));
  }
  return row_weights;
}

Tensor SupervisedAlgorithm::Batches::batch_means(const Tensor& values) const {
  std::vector<Tensor> batches = values.split(batch_rows);
  for (Tensor& batch : batches) batch = batch.mean().expand_as(batch);
  return at::cat(batches);
}

float SupervisedAlgorithm::Batches::batch_weight() const {
  return 1 / static_cast<float>(divide_up(std::ssize(margins), batch_rows));
}

void SupervisedAlgorithm::Batches::require_pairs() const {
  require(sequences.size() == 2 * margins.size(), "Each row must have a chosen and a rejected sequence.");
}

SupervisedAlgorithm::SupervisedAlgorithm(const Models& models, const TrainingOptions& options)
    : Algorithm(options),
      state_(models.state),
      trained_policy_(add_trained_model({"policy", models.policy, state_->optimizers["policy"],
                                         options.optimizer, options.schedule.learning_rate})) {}

BatchShape SupervisedAlgorithm::batch_shape() const {
  using Kind = RowOrder::Kind;
  const std::string& strategy = options().train_sampling_strategy;
  return {.rows = options().per_device_train_batch_size,
          .keeps_remainder = !options().dataloader_drop_last,
          .batches_per_step = options().gradient_accumulation_steps,
          .evaluation_rows = options().per_device_eval_batch_size,
          .order = {
              .kind = strategy == "random" ? Kind::shuffle_per_epoch
                                           : (strategy == "sequential" ? Kind::sequential : Kind::by_length),
              .seed = static_cast<uint64_t>(options().data_seed.value_or(options().seed)),
              .batch_rows = options().per_device_train_batch_size * options().gradient_accumulation_steps}};
}

double SupervisedAlgorithm::count_tokens(const std::vector<Sequence>& sequences) {
  double tokens = 0;
  for (const Sequence& sequence : sequences) tokens += static_cast<double>(sequence.tokens.size());
  return tokens;
}

Metrics SupervisedAlgorithm::step(Step& step) {
  const int64_t batch_rows = options().per_device_train_batch_size;
  const Batches rows(step.take(step.batches * batch_rows, options().dataloader_drop_last ? batch_rows : 1),
                     batch_rows);
  Metrics metrics = compute_loss(step.runner, rows, Mode::train);
  metrics["grad_norm"] = step.update(trained_policy_, metrics.at("loss"));
  metrics.try_emplace("num_tokens", count_tokens(rows.sequences));
  return metrics;
}

Metrics SupervisedAlgorithm::evaluate(ModelRunner& runner, const Task& task) {
  EvaluationMetrics metrics;
  for_each_batch(task.dataset, batch_shape().evaluation_rows, [&](const std::vector<Example>& examples) {
    const Batches rows(examples, std::ssize(examples));
    Metrics found = compute_loss(runner, rows, Mode::evaluate);
    if (found.contains(token_term)) found["loss"] -= found[token_term];
    metrics.add(found, examples.size(), token_counts(rows));
  });
  Metrics totals = metrics.totals();
  if (const auto term = totals.extract(token_term)) totals["loss"] += term.mapped();
  return totals;
}

Metrics SupervisedAlgorithm::batch_loss(ModelRunner& runner, const std::vector<Example>& batch, Mode mode) {
  Metrics metrics = compute_loss(runner, Batches(batch, std::ssize(batch)), mode);
  metrics.erase(token_term);
  return metrics;
}

}  // namespace burnish
