#include "burnish/algo/reward.h"

#include "burnish/algo/supervised.h"

namespace burnish {
namespace {

class RewardModelling final : public Supervised {
 public:
  RewardModelling(const RewardOptions& options, const Models& models)
      : Supervised(models, options), centering_(options.center_rewards_coefficient.value_or(0)) {
    require_one_score(policy(), "A reward model");
  }

 private:
  Metrics run(Runner& runner, const Rows& rows, Mode mode) override {
    const Meter::Span phase = runner.meter().phase("train");
    rows.require_pairs();
    std::vector<Sequence> sequences(rows.sequences.size());
    std::transform(
        rows.sequences.begin(), rows.sequences.end(), sequences.begin(),
        [&](const Sequence& sequence) { return classified(sequence.tokens, policy().config().pad_token); });
    const Tensor shares = to_tensor(rows.shares(), policy().device());
    const Tensor margins = to_tensor(rows.margins, policy().device());
    const auto loss = [&](const Scores& scores, const Part& part) {
      const Sides rewards(scores.values.squeeze(1));
      const Range pairs = pairs_of(part);
      const Tensor ranking = -at::log_sigmoid(rewards.chosen - rewards.rejected - pairs.of(margins));
      return (pairs.of(shares) * (ranking + centering_ * (rewards.chosen + rewards.rejected).square())).sum();
    };
    const Outcome outcome =
        runner.run(policy(), sequences, {.loss = loss, .per_token = false, .unit = 2}, mode);

    const Tensor all = outcome.scores.values.squeeze(1).to(at::kCPU);
    const Sides rewards(all);
    return {{"loss", number(outcome.loss)},
            {"accuracy", mean_of(rewards.chosen > rewards.rejected)},
            {"margin", mean_of(rewards.chosen - rewards.rejected)},
            {"min_reward", number(all.min())},
            {"mean_reward", mean_of(all)},
            {"max_reward", number(all.max())}};
  }

  double centering_;
};

}  // namespace

void RewardOptions::visit(OptionVisitor& visit) {
  TrainingOptions::visit(visit);
  visit("center_rewards_coefficient", center_rewards_coefficient);
}

std::unique_ptr<Algorithm> make_algorithm(const RewardOptions& options, const Models& models) {
  return std::make_unique<RewardModelling>(options, models);
}

}  // namespace burnish
