#include "burnish/algo/grpo.h"

#include "burnish/algo/advantages.h"
#include "burnish/algo/group_algorithm.h"

namespace burnish {
namespace {

std::unique_ptr<PolicyLoss> grpo_loss(const GrpoOptions& options) {
  using Surrogate = ClippedLossOptions::Surrogate;
  using Level = ClippedLossOptions::Level;
  return make_clipped_loss(
      {.surrogate = options.loss_type == "cispo" ? Surrogate::cispo : Surrogate::clipped_ratio,
       .level = options.importance_sampling_level == "token" ? Level::token : Level::sequence_mean,
       .epsilon_low = options.epsilon,
       .epsilon_high = options.epsilon_high.value_or(options.epsilon),
       .delta = options.delta,

       .kl_coefficient = options.beta,
       .corrects_kl_bias = options.use_bias_correction_kl,
       .entropy_coefficient = options.entropy_coef});
}

class Grpo final : public GroupAlgorithm {
 public:
  Grpo(const GrpoOptions& options, const Models& models)
      : GroupAlgorithm(options, models, grpo_loss(options), /*can_use_tape=*/!options.filter_groups),
        options_(options) {}

 private:
  RolloutBatch generate(const RolloutRequest& request) override {
    const Tensor baseline = options_.adv_estimator == "remax" ? greedy_rewards(request) : Tensor();
    RolloutBatch batch = RlAlgorithm::generate(request);
    batch.baseline_rewards = baseline;
    return batch;
  }

  void score(const RolloutRequest& request, RolloutBatch& batch) override {
    if (!options_.filter_groups || request.mode() == Mode::evaluate)
      return RlAlgorithm::score(request, batch);
    batch = dynamic_sampling(request, std::move(batch));
    batch.loss_inputs.old_log_probs = batch.sampled_log_probs();
    batch.loss_inputs.reference_log_probs = batch.padded(reference_log_probs(request.runner, batch));
  }

  void estimate_advantages(RolloutBatch& batch, Mode /*mode*/) override {
    batch.loss_inputs.advantages = advantages(batch);
  }

  float token_weight(const TokenCounts& counts) const override {
    if (options_.loss_type == "grpo") return 1 / (counts.episodes_in_batch * counts.in_episode);
    if (options_.loss_type == "dr_grpo")
      return 1 / (counts.episodes_in_batch * static_cast<float>(options_.generation.max_completion_length));
    return 1 / (options_.loss_type == "bnpo" ? counts.in_batch : counts.mean_per_batch);
  }

  /// [episodes, longest]. An episode with no reward has no advantage, and is left out of the statistics.
  Tensor advantages(const RolloutBatch& batch) const {
    const Tensor rewards = reward_manager_.total(batch);
    const Tensor mask = batch.layout().mask() * rewards.isnan().logical_not().unsqueeze(1);
    const auto on_every_token = [&](const Tensor& values) { return values.nan_to_num().unsqueeze(1) * mask; };
    const std::string& estimator = options_.adv_estimator;
    if (estimator == "grpo") return on_every_token(group_advantages(batch));
    if (estimator == "remax")
      return on_every_token(rewards - batch.baseline_rewards.repeat_interleave(batch.group_size, 0));
    if (estimator == "reinforce_plus_plus")
      return whiten(reward_to_go(on_last_token(rewards.nan_to_num(), mask), mask, options_.gamma), mask);
    return whiten(on_every_token(subtract_group_mean(rewards, batch.group_size)), mask);
  }

  Tensor group_advantages(const RolloutBatch& batch) const {
    const Tensor rewards = reward_manager_.total(batch);
    if (options_.multi_objective_aggregation == "normalize_then_sum") {
      const Tensor each = divide_by_std(subtract_group_mean(batch.rewards, batch.group_size),
                                        group_std(batch.rewards, batch.group_size));
      return normalize((each * reward_manager_.weights()).nansum(1).masked_fill(rewards.isnan(), NAN));
    }
    Tensor centred = subtract_group_mean(rewards, batch.group_size);
    if (options_.scale_rewards == "none") return centred;
    return divide_by_std(
        centred, options_.scale_rewards == "group" ? group_std(rewards, batch.group_size) : nan_std(rewards));
  }

  /// ReMax's baseline: the reward of each prompt's greedy completion.
  Tensor greedy_rewards(const RolloutRequest& request) const {
    GenerationOptions greedy = options_.generation;
    greedy.num_generations = 1;
    greedy.temperature = 0;
    RolloutBatch batch = sample(request, greedy, /*key=*/0);
    compute_rewards(request, batch);
    return reward_manager_.total(batch);
  }

  /// DAPO's dynamic sampling. It drops groups whose rewards are all equal, and samples further prompts until
  /// the batch is full. The last round fills it with any groups. The metrics cover everything that was
  /// sampled.
  RolloutBatch dynamic_sampling(const RolloutRequest& request, RolloutBatch sampled) {
    RolloutBatch kept;
    MetricMeans means;
    for (int64_t round = 1;; ++round) {
      compute_rewards(request, sampled);
      means.add(sampled.metrics);
      const Tensor varies = group_std(reward_manager_.task_reward(sampled), sampled.group_size)
                                .slice(0, 0, {}, sampled.group_size) > 0;
      const auto usable = round == options_.max_num_gen_batches ? sampled.groups()
                                                                : static_cast<int64_t>(number(varies.sum()));
      std::fill(kept.scored_indices.begin(), kept.scored_indices.end(), -1);
      kept.append_groups(sampled, varies, std::min(usable, sampled.groups() - kept.groups()));
      if (kept.groups() == std::ssize(request.prompts)) {
        kept.metrics = means.means();
        kept.metrics["num_tokens"] *= static_cast<double>(round);
        kept.metrics["num_gen_batches"] = static_cast<double>(round);
        return kept;
      }
      sampled = generate(next_request(*request.step));
    }
  }

  GrpoOptions options_;
};

}  // namespace

void GrpoOptions::check() const {
  GroupOptions::check();
  require_one_of("loss_type", loss_type, {"dapo", "grpo", "dr_grpo", "bnpo", "cispo"});
  require_one_of("scale_rewards", scale_rewards, {"group", "batch", "none"});
  require_one_of("multi_objective_aggregation", multi_objective_aggregation,
                 {"sum_then_normalize", "normalize_then_sum"});
  require_one_of("importance_sampling_level", importance_sampling_level, {"token", "sequence"});
  require_one_of("adv_estimator", adv_estimator,
                 {"grpo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax"});
  require_positive("delta", delta.value_or(1));
  require_at_least("max_num_gen_batches", max_num_gen_batches, 1);
  require_between("gamma", gamma, 0, 1);
  if (adv_estimator == "grpo" || adv_estimator == "reinforce_plus_plus_baseline") {
    require_group(*this, fmt::format("The {} advantage", adv_estimator));
  }
  if (filter_groups) require_group(*this, "filter_groups");
  require(!filter_groups || adv_estimator != "remax",
          "filter_groups cannot be used with the remax advantage.");
  require(gamma == 1 || (adv_estimator == "reinforce_plus_plus" && importance_sampling_level == "token"),
          "A gamma below 1 needs adv_estimator reinforce_plus_plus and importance_sampling_level token.");
}

std::unique_ptr<Algorithm> make_algorithm(const GrpoOptions& options, const Models& models) {
  return std::make_unique<Grpo>(options, models);
}

}  // namespace burnish
