#pragma once

#include "burnish/algo/models.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// A trainer whose step takes some rows, adds their gradients and updates once.
class Supervised : public Algorithm {
 public:
  Supervised(const Models& models, const TrainingOptions& options);

  const TrainingOptions& options() const final { return options_; }
  const Model& policy() const final { return optimizer_.model(); }
  Cadence cadence() const final;
  MemoryNeeds memory_needs() const override { return {.models = {&policy()}}; }
  void start() final { optimizer_.start(); }
  void carry_tensors(const Archive& archive) override {
    optimizer_.carry(archive["policy"], /*is_policy=*/true);
  }
  Metrics step(Step& step) override;
  Metrics evaluate(Runner& runner, Dataset& dataset) override;

 protected:
  /// A step's rows. TRL would take them `batch_rows` at a time, and average those batches' losses.
  struct Rows {
    std::vector<Sequence> sequences;
    std::vector<float> margins;
    int64_t batch_rows = 1;

    Rows(const std::vector<Example>& examples, int64_t rows_in_batch);

    /// Each row's share of the loss, where a batch takes the mean of its rows, each counted `counts` times.
    std::vector<float> shares(const std::vector<float>& counts) const;
    std::vector<float> shares() const { return shares(std::vector<float>(margins.size(), 1)); }

    void require_pairs() const;
  };

  /// Returns `loss` and the trainer's own metrics.
  virtual Metrics run(Runner& runner, const Rows& rows, Mode mode) = 0;

  /// For each of those metrics that is a mean over tokens and not over rows, the number of those tokens.
  virtual Metrics token_counts(const Rows& /*rows*/) const { return {}; }

  const std::shared_ptr<TrainingState> state_;

 private:
  TrainingOptions options_;
  Optimizer optimizer_;
};

/// The chosen and the rejected side of [2 * pairs] values.
struct Sides {
  explicit Sides(const Tensor& values)
      : chosen(values.slice(0, 0, {}, 2)), rejected(values.slice(0, 1, {}, 2)) {}

  Tensor chosen;
  Tensor rejected;
};

inline Range pairs_of(const Part& part) {
  return {part.sequences.first / 2, part.sequences.end / 2};
}

}  // namespace burnish
