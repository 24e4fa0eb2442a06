#include "burnish/algo/ppo_style_algorithm.h"

#include <numeric>

namespace burnish {

void ProximalOptions::check() const {
  RlOptions::check();
  require_at_least("num_ppo_epochs", num_ppo_epochs, 1);
  require_at_least("num_mini_batches", num_mini_batches, 1);
  require(rollout_completions(*this) % num_mini_batches == 0,
          "A rollout has {} completions, which must be a multiple of num_mini_batches, {}.",
          rollout_completions(*this), num_mini_batches);
  require_at_least("cliprange", cliprange, 0);
  require(clip_ratio_c.value_or(2) > 1, "clip_ratio_c must be above 1, or unset for no dual clip.");
}

ClippedLossOptions proximal_loss_options(const ProximalOptions& options) {
  return {.epsilon_low = options.cliprange,
          .epsilon_high = options.epsilon_high.value_or(options.cliprange),
          .dual_clip = options.clip_ratio_c,
          .entropy_coefficient = options.entropy_coef};
}

PpoStyleAlgorithm::PpoStyleAlgorithm(const ProximalOptions& options, const Models& models,
                                     Reference reference, std::unique_ptr<PolicyLoss> loss, bool can_use_tape)
    : RlAlgorithm(options, models, reference, std::move(loss), can_use_tape),
      epochs_(options.num_ppo_epochs),
      mini_batches_(options.num_mini_batches) {}

Metrics PpoStyleAlgorithm::update(Step& step) {
  RolloutBatch batch = *std::exchange(rollout_, std::nullopt);
  const int64_t size = batch.size() / mini_batches_;
  MetricMeans means;
  double grad_norm = 0;
  for (int64_t epoch = 0; epoch < epochs_; ++epoch) {
    const std::vector<int64_t> order = shuffled_episodes(batch);
    for (int64_t index = 0; index < mini_batches_; ++index) {
      const Metrics metrics =
          mini_batch_pass(step.runner, batch, std::span(order).subspan(index * size, size), &step);
      means.add(metrics);
      grad_norm = step.update(trained_policy_, metrics.at("loss"));
      batch.is_on_policy = false;
    }
  }
  batch.metrics.merge(means.means());
  batch.metrics["grad_norm"] = grad_norm;
  return batch.metrics;
}

Metrics PpoStyleAlgorithm::evaluate_loss(ModelRunner& runner, const RolloutBatch& batch) {
  std::vector<int64_t> all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  return mini_batch_pass(runner, batch, all, /*step=*/nullptr);
}

Metrics PpoStyleAlgorithm::mini_batch_pass(ModelRunner& runner, const RolloutBatch& batch,
                                           std::span<const int64_t> indices, Step* step) {
  // An episode to which no reward function applies trains neither the policy nor the values.
  const std::vector<int64_t> is_unscored = to_vector<int64_t>(batch.rewards.isnan().all(1));
  size_t tokens = 0;
  for (const int64_t index : indices)
    tokens += is_unscored[index] ? 0 : batch.sequences[index].outputs.size();
  std::vector<WeightedEpisode> episodes;
  for (const int64_t index : indices) {
    const float weight = is_unscored[index] ? 0 : 1 / static_cast<float>(std::max<size_t>(tokens, 1));
    episodes.push_back({index, weight, weight});
  }
  Metrics metrics = policy_pass(runner, batch, episodes, step ? Mode::train : Mode::evaluate);
  for (const auto& [name, value] : critic_pass(runner, batch, episodes, step)) metrics[name] += value;
  return metrics;
}

}  // namespace burnish
