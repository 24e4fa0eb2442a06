#pragma once

#include "burnish/algo/models.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// An algorithm whose step takes some rows, adds their gradients and updates once.
class SupervisedAlgorithm : public Algorithm {
 public:
  SupervisedAlgorithm(const Models& models, const TrainingOptions& options);

  BatchShape batch_shape() const final;
  Metrics step(Step& step) override;
  Metrics evaluate(ModelRunner& runner, const Task& task) override;
  Metrics batch_loss(ModelRunner& runner, const std::vector<Example>& batch, Mode mode) final;

 protected:
  /// A step's rows. TRL takes them in batches of `batch_rows`, and averages those batches' losses.
  struct Batches {
    std::vector<Sequence> sequences;
    std::vector<float> margins;
    int64_t batch_rows = 1;

    Batches(const std::vector<Example>& examples, int64_t rows_in_batch);

    /// The weight of each row in the step's loss, where a batch's loss is a mean over its rows' `counts`.
    std::vector<float> row_weights(const std::vector<float>& counts) const;
    std::vector<float> row_weights() const { return row_weights(std::vector<float>(margins.size(), 1)); }

    /// [rows] to [rows]: for each row, the mean of its batch's values.
    Tensor batch_means(const Tensor& values) const;

    float batch_weight() const;
    void require_pairs() const;
  };

  /// In an evaluation, this metric is the part of `loss` that is a mean over tokens, where the rest is a mean
  /// over rows. The two parts are averaged separately.
  static constexpr const char* token_term = "token_term";

  static double count_tokens(const std::vector<Sequence>& sequences);

  /// Computes the loss and, in training, adds its gradients. Returns `loss` and the trainer's other metrics.
  /// Without `num_tokens`, all the rows' tokens are counted.
  virtual Metrics compute_loss(ModelRunner& runner, const Batches& rows, Mode mode) = 0;

  /// For each of those metrics that is not a mean over all the rows, the number of its tokens or rows.
  virtual Metrics token_counts(const Batches& /*rows*/) const { return {}; }

  const std::shared_ptr<TrainingState> state_;

 private:
  const TrainedModel& trained_policy_;
};

/// Splits [2 * pairs] values into those of the chosen and of the rejected sequences.
struct Pairs {
  explicit Pairs(const Tensor& values)
      : chosen(values.slice(0, 0, {}, 2)), rejected(values.slice(0, 1, {}, 2)) {}

  Tensor chosen;
  Tensor rejected;
};

inline Range pairs_of(const LossChunk& chunk) {
  return {chunk.sequences.first / 2, chunk.sequences.end / 2};
}

}  // namespace burnish
