#include "burnish/algo/supervised.h"

#include <numeric>

#include "burnish/core/numbers.h"
#include "burnish/train/evaluation.h"

namespace burnish {

Supervised::Rows::Rows(const std::vector<Example>& examples, int64_t rows_in_batch)
    : batch_rows(rows_in_batch) {
  for (const Example& example : examples) {
    sequences.insert(sequences.end(), example.sequences.begin(), example.sequences.end());
    margins.push_back(example.margin);
  }
}

std::vector<float> Supervised::Rows::shares(const std::vector<float>& counts) const {
  const int64_t rows = std::ssize(counts);
  const auto batches = static_cast<float>(divide_up(rows, batch_rows));
  std::vector<float> shares(rows);
  for (int64_t first = 0; first < rows; first += batch_rows) {
    const int64_t end = std::min(first + batch_rows, rows);
    const float total = std::accumulate(counts.begin() + first, counts.begin() + end, 0.0F);
    std::fill(shares.begin() + first, shares.begin() + end, 1 / (batches * std::max(total, 1.0F)));
  }
  return shares;
}

void Supervised::Rows::require_pairs() const {
  require(sequences.size() == 2 * margins.size(), "Each row must have a chosen and a rejected sequence.");
}

Supervised::Supervised(const Models& models, const TrainingOptions& options)
    : state_(models.state),
      options_(options),
      optimizer_(models.policy, state_->policy_optimizer, options.optimizer, options.schedule.learning_rate) {
}

Cadence Supervised::cadence() const {
  using Kind = RowOrder::Kind;
  const std::string& strategy = options_.train_sampling_strategy;
  return {.rows = options_.per_device_train_batch_size,
          .keeps_remainder = !options_.dataloader_drop_last,
          .batches_per_step = options_.gradient_accumulation_steps,
          .evaluation_rows = options_.per_device_eval_batch_size,
          .order = {
              .kind = strategy == "random" ? Kind::reseeded
                                           : (strategy == "sequential" ? Kind::sequential : Kind::by_length),
              .seed = options_.data_seed.value_or(options_.seed),
              .batch_rows = options_.per_device_train_batch_size * options_.gradient_accumulation_steps}};
}

Metrics Supervised::step(Step& step) {
  const int64_t batch_rows = options_.per_device_train_batch_size;
  const Rows rows(step.take(step.batches * batch_rows, options_.dataloader_drop_last ? batch_rows : 1),
                  batch_rows);
  Metrics metrics = run(step.runner, rows, Mode::learn);
  metrics["grad_norm"] = step.update(optimizer_, metrics.at("loss"));
  double& tokens = metrics["num_tokens"];
  for (const Sequence& sequence : rows.sequences) tokens += static_cast<double>(sequence.tokens.size());
  return metrics;
}

Metrics Supervised::evaluate(Runner& runner, Dataset& dataset) {
  EvaluationMetrics metrics;
  for_each_batch(dataset, cadence().evaluation_rows, [&](const std::vector<Example>& examples) {
    const Rows rows(examples, std::ssize(examples));
    metrics.add(run(runner, rows, Mode::evaluate), examples.size(), token_counts(rows));
  });
  return metrics.totals();
}

}  // namespace burnish
