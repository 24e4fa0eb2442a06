#include "burnish/algo/rloo.h"

#include "burnish/algo/advantages.h"

namespace burnish {
namespace {

PolicyLoss rloo_loss(const RlooOptions& options) {
  return {.level = PolicyLoss::Level::sequence_sum,
          .epsilon_low = options.epsilon,
          .epsilon_high = options.epsilon_high.value_or(options.epsilon),
          .temperature = static_cast<float>(options.generation.temperature)};
}

class Rloo final : public Replaying {
 public:
  Rloo(const RlooOptions& options, const Models& models)
      : Replaying(options, models, rloo_loss(options), /*fills_tape=*/true), own_(options) {}

 private:
  Lesson study(const Occasion& occasion) override {
    Lesson lesson{.experience = collector_.sample(occasion)};
    Experience& experience = lesson.experience;
    const Tensor reference = start_reference(occasion, experience);
    collector_.judge(occasion, experience);
    lesson.metrics = collector_.metrics(experience);

    const Tensor mask = experience.layout().mask();
    Tensor rewards = collector_.total(experience);
    if (const auto& range = own_.reward_clip_range) rewards = rewards.clamp(range->front(), range->back());
    if (reference.defined()) {
      const Tensor kl = (experience.sampled_log_probs() - by_episode(experience, reference)).sum(1);
      rewards = rewards - own_.beta * kl;
      lesson.metrics["kl"] = number(kl.sum() / mask.sum().clamp_min(1));
    }
    const Tensor advantages = leave_one_out(rewards, experience.group);
    lesson.targets.advantages =
        (own_.normalize_advantages ? standardised(advantages) : advantages).nan_to_num().unsqueeze(1) * mask;
    return lesson;
  }

  // Each token carries its sequence's loss, so they share one sequence's weight.
  float token_weight(const Counts& counts) const override {
    return 1 / (counts.episodes_in_batch * counts.episode);
  }

  RlooOptions own_;
};

}  // namespace

void RlooOptions::visit(OptionVisitor& visit) {
  ReplayOptions::visit(visit);
  visit("normalize_advantages", normalize_advantages);
  visit("reward_clip_range", reward_clip_range);
}

void RlooOptions::check() const {
  ReplayOptions::check();
  require_group("RLOO");
  require(!reward_clip_range || reward_clip_range->front() <= reward_clip_range->back(),
          "reward_clip_range must be the least reward, then the greatest.");
}

std::unique_ptr<Algorithm> make_algorithm(const RlooOptions& options, const Models& models) {
  return std::make_unique<Rloo>(options, models);
}

}  // namespace burnish
