#pragma once

#include "burnish/algo/rl.h"

namespace burnish {

/// The terms of the loss that PPO and PRIME share.
ClippedLossOptions proximal_loss_options(const ProximalOptions& options);

/// Updates as PPO does. A step is one rollout, with an update for each mini-batch of each PPO epoch. An
/// update's loss is the mean over its tokens.
class PpoStyleAlgorithm : public RlAlgorithm {
 protected:
  PpoStyleAlgorithm(const ProximalOptions& options, const Models& models, Reference reference,
                    std::unique_ptr<PolicyLoss> loss, bool can_use_tape);

  /// Computes a separate critic's loss on a mini-batch, which is added to the policy's. It also updates the
  /// critic, unless `step` is null.
  virtual Metrics critic_pass(ModelRunner& /*runner*/, const RolloutBatch& /*batch*/,
                              const std::vector<WeightedEpisode>& /*episodes*/, Step* /*step*/) {
    return {};
  }

 private:
  bool needs_rollout(const Step& /*step*/) const final { return !rollout_; }
  void enqueue(RolloutBatch batch) final { rollout_ = std::move(batch); }
  Metrics update(Step& step) final;
  Metrics evaluate_loss(ModelRunner& runner, const RolloutBatch& batch) final;
  Metrics mini_batch_pass(ModelRunner& runner, const RolloutBatch& batch, std::span<const int64_t> indices,
                          Step* step);

  int64_t epochs_;
  int64_t mini_batches_;
  std::optional<RolloutBatch> rollout_;
};

}  // namespace burnish
