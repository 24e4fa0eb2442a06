#include "burnish/algo/reward.h"

#include "burnish/algo/supervised.h"

namespace burnish {
namespace {

class RewardModeling final : public SupervisedAlgorithm {
 public:
  RewardModeling(const RewardOptions& options, const Models& models)
      : SupervisedAlgorithm(models, options), centering_(options.center_rewards_coefficient.value_or(0)) {
    require_one_score(policy(), "A reward model");
  }

 private:
  Metrics compute_loss(ModelRunner& runner, const Batches& rows, Mode mode) override {
    const Profiler::Span phase = runner.profiler().phase("train");
    rows.require_pairs();
    std::vector<Sequence> sequences(rows.sequences.size());
    std::transform(rows.sequences.begin(), rows.sequences.end(), sequences.begin(),
                   [&](const Sequence& sequence) {
                     return classifier_input(sequence.tokens, policy().config().pad_token);
                   });
    const Tensor row_weights = to_tensor(rows.row_weights(), policy().device());
    const Tensor margins = to_tensor(rows.margins, policy().device());
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      const Pairs rewards(outputs.values.squeeze(1));
      const Range pairs = pairs_of(chunk);
      const Tensor ranking = -at::log_sigmoid(rewards.chosen - rewards.rejected - pairs.of(margins));
      return (pairs.of(row_weights) * (ranking + centering_ * (rewards.chosen + rewards.rejected).square()))
          .sum();
    };
    const ModelOutput output =
        runner.run(policy(), sequences, {.compute = loss, .per_token = false, .keep_together = 2}, mode);

    const Tensor all = output.outputs.values.squeeze(1).to(at::kCPU);
    const Pairs rewards(all);
    return {{"loss", number(output.loss)},
            {"accuracy", mean_of(rewards.chosen > rewards.rejected)},
            {"margin", mean_of(rewards.chosen - rewards.rejected)},
            {"min_reward", number(all.min())},
            {"mean_reward", mean_of(all)},
            {"max_reward", number(all.max())}};
  }

  double centering_;
};

}  // namespace

void RewardOptions::check() const {
  TrainingOptions::check();
}

std::unique_ptr<Algorithm> make_algorithm(const RewardOptions& options, const Models& models) {
  return std::make_unique<RewardModeling>(options, models);
}

}  // namespace burnish
