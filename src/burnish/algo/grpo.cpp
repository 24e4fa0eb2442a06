#include "burnish/algo/grpo.h"

#include "burnish/algo/advantages.h"
#include "burnish/algo/group_algorithm.h"

namespace burnish {
namespace {

std::unique_ptr<PolicyLoss> grpo_loss(const GrpoOptions& options, const Models& models) {
  using Surrogate = ClippedLossOptions::Surrogate;
  using Level = ClippedLossOptions::Level;
  const std::map<std::string, Surrogate> surrogates{
      {"cispo", Surrogate::cispo}, {"sapo", Surrogate::sapo}, {"vespo", Surrogate::vespo}};
  constexpr double cispo_cap = 5;
  const auto found = surrogates.find(options.loss_type);
  require(
      !models.policy_loss.terms ||
          (found == surrogates.end() && !options.delta && options.importance_sampling_level == "token"),
      "policy_loss replaces the term that delta, importance_sampling_level and a loss_type of cispo, sapo "
      "or vespo would set. Leave those out.");
  return make_clipped_loss(
      {.surrogate = found == surrogates.end() ? Surrogate::clipped_ratio : found->second,
       .level = options.importance_sampling_level == "token" ? Level::token : Level::sequence_mean,
       .epsilon_low = options.epsilon,
       .epsilon_high =
           options.epsilon_high.value_or(options.loss_type == "cispo" ? cispo_cap : options.epsilon),
       .delta = options.delta,
       .kl_coefficient = options.beta,
       .corrects_kl_bias = options.use_bias_correction_kl,
       // An adaptive coefficient goes into the tokens' weights.
       .entropy_coefficient = options.use_adaptive_entropy ? 1 : options.entropy_coef,
       .sapo_temperature = {options.sapo_temperature_pos, options.sapo_temperature_neg},
       .vespo_k = {options.vespo_k_pos, options.vespo_k_neg},
       .vespo_lambda = {options.vespo_lambda_pos, options.vespo_lambda_neg},
       .off_policy_threshold = options.off_policy_mask_threshold,
       .varies_within_sequences = options.top_entropy_quantile < 1 || options.adv_estimator == "custom"},
      models.policy_loss);
}

/// Keeps the tokens whose entropy is in the top `share` of their per-device batch. The entropy bonus becomes
/// a mean over those.
void mask_low_entropy(MiniBatch& mini_batch, const Tensor& entropy, double share) {
  std::vector<int64_t> batches;
  for (const WeightedEpisode& episode : mini_batch.episodes) batches.push_back(episode.batch);
  const Tensor batch_of_token = mini_batch.layout.repeat_per_element(to_tensor(batches));
  LossInputs& inputs = mini_batch.inputs;
  inputs.policy_mask = at::zeros_like(entropy);
  for (const int64_t batch : std::set(batches.begin(), batches.end())) {
    const Tensor in_batch = batch_of_token == batch;
    const Tensor own = entropy.masked_select(in_batch);
    if (own.numel() == 0) continue;
    const Tensor kept = in_batch & (entropy >= own.quantile(1 - share));
    inputs.policy_mask += kept;
    inputs.entropy_weights =
        at::where(in_batch, inputs.entropy_weights * kept * own.numel() / kept.sum(), inputs.entropy_weights);
  }
}

class Grpo final : public GroupAlgorithm {
 public:
  Grpo(const GrpoOptions& options, const Models& models)
      : GroupAlgorithm(options, models, grpo_loss(options, models), /*can_use_tape=*/!options.filter_groups),
        options_(options),
        custom_advantages_(models.advantages),
        entropy_coefficient_(options.entropy_coef) {
    require(options.adv_estimator != "custom" || custom_advantages_,
            "adv_estimator is custom, but has no function.");
  }

  void start() override {
    GroupAlgorithm::start();
    entropy_coefficient_ = options_.entropy_coef;
    is_entropy_low_ = false;
  }

  void serialize_progress(const Archive& archive) override {
    GroupAlgorithm::serialize_progress(archive);
    if (!options_.use_adaptive_entropy || (archive.is_loading() && !archive.has("entropy_coefficient")))
      return;
    archive.value("entropy_coefficient", entropy_coefficient_);
    archive.value("is_entropy_low", is_entropy_low_);
  }

 private:
  void prepare_pass(ModelRunner& runner, const RolloutBatch& /*batch*/, MiniBatch& mini_batch, Loss& loss,
                    Tape* tape) const override {
    if (options_.top_entropy_quantile < 1) {
      const Loss scoring{.temperature = loss.temperature, .replays_routing = loss.replays_routing};
      const Tensor entropy =
          runner.run(policy(), mini_batch.sequences, scoring, Mode::evaluate, tape).outputs.entropy;
      mask_low_entropy(mini_batch, entropy.to(at::kCPU), options_.top_entropy_quantile);
    }
    if (options_.use_adaptive_entropy)
      mini_batch.inputs.entropy_weights =
          mini_batch.inputs.entropy_weights * (is_entropy_low_ ? entropy_coefficient_ : 0);
  }

  void finish_pass(const RolloutBatch& /*batch*/, const MiniBatch& mini_batch, const TokenOutputs& outputs,
                   Metrics& metrics) const override {
    if (!options_.use_adaptive_entropy) return;
    const Tensor& mask = mini_batch.inputs.policy_mask;
    const Tensor entropy = mask.defined() ? outputs.entropy.masked_select(mask > 0) : outputs.entropy;
    metrics["entropy_sum"] = number(entropy.sum());
    metrics["entropy_tokens"] = static_cast<double>(entropy.numel());
  }

  /// The adaptive bonus applies in the step after one whose entropy was at or below the target, and grows
  /// while that lasts.
  void finish_update(Metrics& metrics, Mode mode) override {
    if (options_.use_adaptive_entropy) {
      const double sum = metrics.extract("entropy_sum").mapped();
      const double tokens = metrics.extract("entropy_tokens").mapped();
      if (mode == Mode::evaluate) return;
      is_entropy_low_ = sum <= options_.entropy_target * tokens;
      const double change = options_.entropy_coef_delta;
      entropy_coefficient_ = is_entropy_low_
                                 ? std::min(entropy_coefficient_ + change, options_.entropy_coef_max)
                                 : std::max(entropy_coefficient_ - change, options_.entropy_coef_min);
    }
    if (mode == Mode::train && metrics.contains("policy_loss"))
      metrics["entropy_coef"] = entropy_coefficient_;
  }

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
    if (options_.loss_type == "luspo") return 1 / counts.episodes_in_batch;
    if (options_.loss_type == "grpo" || options_.loss_type == "sapo")
      return 1 / (counts.episodes_in_batch * counts.in_episode);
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
    if (estimator == "custom") {
      const Tensor given = custom_advantages_(batch, rewards);
      return given.dim() == 1 ? on_every_token(given) : at::where(mask > 0, given, 0);
    }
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
  AdvantageFunction custom_advantages_;
  double entropy_coefficient_;
  bool is_entropy_low_ = false;
};

}  // namespace

void GrpoOptions::check() const {
  GroupOptions::check();
  require_one_of("loss_type", loss_type,
                 {"dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"});
  require_one_of("scale_rewards", scale_rewards, {"group", "batch", "none"});
  require_one_of("multi_objective_aggregation", multi_objective_aggregation,
                 {"sum_then_normalize", "normalize_then_sum"});
  require_one_of("importance_sampling_level", importance_sampling_level, {"token", "sequence"});
  require_one_of("adv_estimator", adv_estimator,
                 {"grpo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "custom"});
  require_between("top_entropy_quantile", top_entropy_quantile, 0, 1);
  require_at_least("off_policy_mask_threshold", off_policy_mask_threshold.value_or(0), 0);
  require_positive("sapo_temperature_pos", sapo_temperature_pos);
  require_positive("sapo_temperature_neg", sapo_temperature_neg);
  require_at_least("entropy_coef_max", entropy_coef_max, entropy_coef_min);
  require(
      adv_estimator != "custom" ||
          (scale_rewards == "group" && multi_objective_aggregation == "sum_then_normalize"),
      "A function as adv_estimator replaces scale_rewards and multi_objective_aggregation. Leave those out.");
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
