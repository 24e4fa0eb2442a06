#pragma once

#include <deque>

#include "burnish/algo/rl.h"

namespace burnish {

/// Updates as TRL's GRPO and RLOO do. A rollout is split into batches, which are queued `num_iterations`
/// times. A step is one update on the next `gradient_accumulation_steps` batches.
class GroupAlgorithm : public RlAlgorithm {
 public:
  BatchShape batch_shape() const final;
  void start() override;
  void serialize_progress(const Archive& archive) override;

 protected:
  GroupAlgorithm(const GroupOptions& options, const Models& models, std::unique_ptr<PolicyLoss> loss,
                 bool can_use_tape);

  /// The numbers by which a loss may be averaged.
  struct TokenCounts {
    float in_episode = 0;
    float in_batch = 0;
    float mean_per_batch = 0;  ///< The mean over the rollout's batches.
    float episodes_in_batch = 0;
  };

  /// The weight of each of an episode's tokens in its batch's loss.
  virtual float token_weight(const TokenCounts& counts) const = 0;

  /// Completes the metrics of an update, once its gradients are known, or of an evaluation's batch.
  virtual void finish_update(Metrics& /*metrics*/, Mode /*mode*/) {}

 private:
  struct QueuedBatch {
    std::shared_ptr<RolloutBatch> rollout;
    std::vector<int64_t> episodes;
  };

  bool needs_rollout(const Step& step) const final { return std::ssize(queue_) < step.batches; }
  void enqueue(RolloutBatch batch) final;
  Metrics update(Step& step) final;
  Metrics evaluate_loss(ModelRunner& runner, const RolloutBatch& batch) final;

  /// Weights a batch's episodes. `share` is the batch's weight in its update.
  std::vector<WeightedEpisode> weighted(const RolloutBatch& rollout, const std::vector<int64_t>& episodes,
                                        float share) const;

  int64_t iterations_;
  std::deque<QueuedBatch> queue_;  ///< Between steps, all its batches are of one rollout.
  int64_t batches_done_ = 0;
};

}  // namespace burnish
