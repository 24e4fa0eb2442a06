#include "burnish/algo/reward_manager.h"

#include <numeric>

#include "burnish/algo/advantages.h"

namespace burnish {
namespace {

Tensor weighted_sum(const Tensor& rewards, const Tensor& weights) {
  return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), NAN);
}

}  // namespace

RewardManager::RewardManager(const RlOptions& options) : options_(options), names_(options.reward_names) {
  std::vector<float> weights(names_.size(), 1);
  if (options.reward_weights) weights.assign(options.reward_weights->begin(), options.reward_weights->end());
  if (options.overlong_buffer_len > 0) {
    names_.emplace_back("overlong_penalty");
    weights.push_back(1);
  }
  weights_ = to_tensor(weights);
}

void RewardManager::compute_rewards(RewardFunctions& functions, RolloutBatch& batch) const {
  std::vector<Tokens> completions(batch.episodes.size());
  std::transform(batch.episodes.begin(), batch.episodes.end(), completions.begin(),
                 std::mem_fn(&Episode::completion));
  std::vector<float> flat;
  for (const std::vector<float>& row : functions.rewards(batch.dataset_rows, completions))
    flat.insert(flat.end(), row.begin(), row.end());
  const int64_t count = std::ssize(options_.reward_names);
  require(std::ssize(flat) == batch.size() * count, "{} functions gave {} rewards for {} completions.", count,
          flat.size(), batch.size());
  batch.rewards = to_tensor(flat).view({batch.size(), count});
  batch.scored_indices.resize(batch.size());
  std::iota(batch.scored_indices.begin(), batch.scored_indices.end(), 0);

  if (const int64_t buffer = options_.overlong_buffer_len; buffer > 0) {
    const Tensor slack = options_.generation.max_completion_length - buffer - batch.lengths();
    const Tensor penalty = (options_.overlong_penalty_factor * slack / buffer).clamp_max(0);
    batch.rewards =
        at::cat({batch.rewards, penalty.masked_fill(batch.rewards.isnan().all(1), NAN).unsqueeze(1)}, 1);
  }
  batch.metrics = metrics(batch);
}

Tensor RewardManager::total(const RolloutBatch& batch) const {
  return weighted_sum(batch.rewards, weights_);
}

Tensor RewardManager::task_reward(const RolloutBatch& batch) const {
  const int64_t count = std::ssize(options_.reward_names);
  return weighted_sum(batch.rewards.narrow(1, 0, count), weights_.narrow(0, 0, count));
}

Metrics RewardManager::metrics(const RolloutBatch& batch) const {
  Metrics metrics = batch.length_metrics();
  if (names_.empty()) return metrics;
  for (int64_t function = 0; function < std::ssize(names_); ++function) {
    const Tensor rewards = batch.rewards.select(1, function);
    metrics[fmt::format("rewards/{}/mean", names_[function])] = number(rewards.nanmean());
    metrics[fmt::format("rewards/{}/std", names_[function])] = number(nan_std(rewards));
  }
  const Tensor rewards = total(batch);
  metrics["reward"] = number(rewards.nanmean());
  metrics["reward_std"] = number(nan_std(rewards));
  metrics["frac_reward_zero_std"] =
      batch.group_size > 1 ? mean_of(group_std(rewards, batch.group_size) == 0) : 1;
  return metrics;
}

}  // namespace burnish
