#include "burnish/algo/grpo.h"

#include "burnish/algo/advantages.h"

namespace burnish {
namespace {

PolicyLoss grpo_loss(const GrpoOptions& options) {
  using Level = PolicyLoss::Level;
  return {.level = options.importance_sampling_level == "token" ? Level::token : Level::sequence_mean,
          .epsilon_low = options.epsilon,
          .epsilon_high = options.epsilon_high.value_or(options.epsilon),
          .delta = options.delta,
          .is_cispo = options.loss_type == "cispo",
          .kl_coefficient = options.beta,
          .corrects_kl_bias = options.use_bias_correction_kl,
          .entropy_coefficient = options.entropy_coef,
          .temperature = static_cast<float>(options.generation.temperature)};
}

class Grpo final : public Replaying {
 public:
  Grpo(const GrpoOptions& options, const Models& models)
      : Replaying(options, models, grpo_loss(options), /*fills_tape=*/!options.filter_groups),
        own_(options) {}

 private:
  Lesson study(const Occasion& occasion) override {
    if (own_.filter_groups && occasion.mode() == Mode::learn) return study_filtered(occasion);
    const Tensor baseline = own_.adv_estimator == "remax" ? greedy_rewards(occasion) : Tensor();
    Lesson lesson{.experience = collector_.sample(occasion)};
    const Tensor reference = start_reference(occasion, lesson.experience);
    collector_.judge(occasion, lesson.experience);
    lesson.metrics = collector_.metrics(lesson.experience);
    lesson.targets = {.advantages = advantages(lesson.experience, baseline),
                      .reference_log_probs = by_episode(lesson.experience, reference)};
    return lesson;
  }

  /// DAPO's dynamic sampling: groups whose rewards all agree make way for those of further prompts. After the
  /// last round they fill any places that are left. The metrics are of all that was sampled.
  Lesson study_filtered(const Occasion& first) {
    Lesson lesson;
    Experience& kept = lesson.experience;
    MetricMeans means;
    int64_t rounds = 0;
    while (kept.groups() < std::ssize(first.prompts)) {
      const Occasion occasion = ++rounds == 1 ? first : next_occasion(*first.step);
      Experience sampled = collector_.sample(occasion);
      collector_.judge(occasion, sampled);
      means.add(collector_.metrics(sampled));
      const Tensor differs =
          spread_in_group(collector_.task_reward(sampled), sampled.group).slice(0, 0, {}, sampled.group) > 0;
      const auto usable =
          rounds == own_.max_num_gen_batches ? sampled.groups() : static_cast<int64_t>(number(differs.sum()));
      std::fill(kept.places.begin(), kept.places.end(), -1);
      kept.append_groups(sampled,
                         preferred_first(differs, std::min(usable, sampled.groups() - kept.groups())));
    }
    lesson.metrics = means.means();
    lesson.metrics["num_tokens"] *= static_cast<double>(rounds);
    lesson.metrics["num_gen_batches"] = static_cast<double>(rounds);
    lesson.targets = {.advantages = advantages(kept, {}),
                      .reference_log_probs = by_episode(kept, start_reference(first, kept))};
    return lesson;
  }

  Tensor greedy_rewards(const Occasion& occasion) const {
    Experience greedy = collector_.decode_greedily(occasion);
    collector_.judge(occasion, greedy);
    return collector_.total(greedy);
  }

  /// [episodes, longest]. An episode with no reward has no advantage, and is left out of the statistics.
  Tensor advantages(const Experience& experience, const Tensor& greedy) const {
    const Tensor rewards = collector_.total(experience);
    const Tensor mask = experience.layout().mask() * rewards.isnan().logical_not().unsqueeze(1);
    const auto on_every_token = [&](const Tensor& values) { return values.nan_to_num().unsqueeze(1) * mask; };
    const std::string& estimator = own_.adv_estimator;
    if (estimator == "grpo") return on_every_token(group_advantages(experience));
    if (estimator == "remax") return on_every_token(rewards - greedy.repeat_interleave(experience.group, 0));
    if (estimator == "reinforce_plus_plus") {
      return whiten(reward_to_go(on_last_token(rewards.nan_to_num(), mask), mask, own_.gamma), mask);
    }
    return whiten(on_every_token(centred_in_group(rewards, experience.group)), mask);
  }

  Tensor group_advantages(const Experience& experience) const {
    const int64_t group = experience.group;
    const Tensor rewards = collector_.total(experience);
    if (own_.multi_objective_aggregation == "normalize_then_sum") {
      const Tensor each =
          scaled_by(centred_in_group(experience.rewards, group), spread_in_group(experience.rewards, group));
      return standardised((each * collector_.weights()).nansum(1).masked_fill(rewards.isnan(), NAN));
    }
    Tensor centred = centred_in_group(rewards, group);
    if (own_.scale_rewards == "none") return centred;
    return scaled_by(centred,
                     own_.scale_rewards == "group" ? spread_in_group(rewards, group) : nan_std(rewards));
  }

  float token_weight(const Counts& counts) const override {
    if (own_.loss_type == "grpo") return 1 / (counts.episodes_in_batch * counts.episode);
    if (own_.loss_type == "dr_grpo") {
      return 1 / (counts.episodes_in_batch * static_cast<float>(own_.generation.max_completion_length));
    }
    return 1 / (own_.loss_type == "bnpo" ? counts.batch : counts.mean_batch);
  }

  GrpoOptions own_;
};

}  // namespace

void GrpoOptions::visit(OptionVisitor& visit) {
  ReplayOptions::visit(visit);
  visit("loss_type", loss_type);
  visit("scale_rewards", scale_rewards);
  visit("multi_objective_aggregation", multi_objective_aggregation);
  visit("importance_sampling_level", importance_sampling_level);
  visit("delta", delta);
  visit("use_bias_correction_kl", use_bias_correction_kl);
  visit("entropy_coef", entropy_coef);
  visit("filter_groups", filter_groups);
  visit("max_num_gen_batches", max_num_gen_batches);
  visit("adv_estimator", adv_estimator);
  visit("gamma", gamma);
}

void GrpoOptions::check() const {
  ReplayOptions::check();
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
    require_group(fmt::format("The {} advantage", adv_estimator));
  }
  if (filter_groups) require_group("filter_groups");
  require(!filter_groups || adv_estimator != "remax",
          "filter_groups cannot be used with the remax advantage.");
  require(gamma == 1 || (adv_estimator == "reinforce_plus_plus" && importance_sampling_level == "token"),
          "A gamma below 1 needs adv_estimator reinforce_plus_plus and importance_sampling_level token.");
}

std::unique_ptr<Algorithm> make_algorithm(const GrpoOptions& options, const Models& models) {
  return std::make_unique<Grpo>(options, models);
}

}  // namespace burnish
