#pragma once

#include "burnish/algo/options.h"
#include "burnish/algo/rollout_batch.h"
#include "burnish/train/dataset.h"

namespace burnish {

/// Calls the reward functions, and combines their rewards by weight. DAPO's overlong penalty, if it is on, is
/// one more function after the user's. Distillation has no functions.
class RewardManager {
 public:
  /// The options must outlive it.
  explicit RewardManager(const RlOptions& options);

  /// Fills in the batch's `rewards`, and sets its metrics to those of lengths and rewards, under TRL's names.
  void compute_rewards(RewardFunctions& functions, RolloutBatch& batch) const;

  /// [functions]
  const Tensor& weights() const { return weights_; }

  /// [episodes]: the weighted sum of the rewards, or NaN where no function applies.
  Tensor total(const RolloutBatch& batch) const;

  /// The same without the overlong penalty.
  Tensor task_reward(const RolloutBatch& batch) const;

 private:
  Metrics metrics(const RolloutBatch& batch) const;

  const RlOptions& options_;
  std::vector<std::string> names_;
  Tensor weights_;
};

}  // namespace burnish
