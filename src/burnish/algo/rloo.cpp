#include "burnish/algo/rloo.h"

#include "burnish/algo/advantages.h"
#include "burnish/algo/group_algorithm.h"

namespace burnish {
namespace {

std::unique_ptr<PolicyLoss> rloo_loss(const RlooOptions& options, const Models& models) {
  return make_clipped_loss({.level = ClippedLossOptions::Level::sequence_sum,
                            .epsilon_low = options.epsilon,
                            .epsilon_high = options.epsilon_high.value_or(options.epsilon)},
                           models.policy_loss);
}

class Rloo final : public GroupAlgorithm {
 public:
  Rloo(const RlooOptions& options, const Models& models)
      : GroupAlgorithm(options, models, rloo_loss(options, models), /*can_use_tape=*/true),
        options_(options) {}

 private:
  void estimate_advantages(RolloutBatch& batch, Mode /*mode*/) override {
    LossInputs& inputs = batch.loss_inputs;
    const Tensor mask = batch.layout().mask();
    Tensor rewards = reward_manager_.total(batch);
    if (const auto& range = options_.reward_clip_range)
      rewards = rewards.clamp(range->front(), range->back());
    if (inputs.reference_log_probs.defined()) {
      const Tensor kl = (inputs.old_log_probs - inputs.reference_log_probs).sum(1);
      rewards = rewards - options_.beta * kl;
      batch.metrics["kl"] = number(kl.sum() / mask.sum().clamp_min(1));
    }
    const Tensor advantages = leave_one_out(rewards, batch.group_size);
    inputs.advantages =
        (options_.normalize_advantages ? normalize(advantages) : advantages).nan_to_num().unsqueeze(1) * mask;
  }

  /// This divides by the length, because each token repeats its sequence's loss.
  float token_weight(const TokenCounts& counts) const override {
    return 1 / (counts.episodes_in_batch * counts.in_episode);
  }

  RlooOptions options_;
};

}  // namespace

void RlooOptions::check() const {
  GroupOptions::check();
  require_group(*this, "RLOO");
  require(!reward_clip_range || reward_clip_range->front() <= reward_clip_range->back(),
          "reward_clip_range must be the lowest reward and then the highest.");
}

std::unique_ptr<Algorithm> make_algorithm(const RlooOptions& options, const Models& models) {
  return std::make_unique<Rloo>(options, models);
}

}  // namespace burnish
