#include "burnish/algo/ppo.h"

#include "burnish/algo/advantages.h"
#include "burnish/core/numbers.h"

namespace burnish {
namespace {

PolicyLoss ppo_loss(const PpoOptions& options, bool shares_trunk) {
  PolicyLoss loss = options.policy_loss();
  loss.value_coefficient = shares_trunk ? options.vf_coef : 0;
  loss.value_clip = options.cliprange_value;
  return loss;
}

class Ppo final : public MiniBatched {
 public:
  Ppo(const PpoOptions& options, const Models& models)
      : MiniBatched(options, models, Reference(models, options.kl_coef != 0),
                    ppo_loss(options, models.second == nullptr),
                    /*fills_tape=*/models.second == nullptr || options.num_mini_batches == 1),
        own_(options),
        kl_coefficient_(options.kl_coef) {
    if (models.second == nullptr) {
      require(policy().heads().has_values(), "PPO needs a policy with a value head, or a separate critic.");
      require(!options.critic_learning_rate,
              "critic_learning_rate is for a separate critic: set value_model_path too.");
      return;
    }
    require_one_score(*models.second, "PPO's critic");
    require(models.second->config().vocabulary >= policy().config().vocabulary,
            "PPO's critic has a smaller vocabulary than the policy. They must share a tokenizer.");
    critic_.emplace(*models.second, state_->second_optimizer, options.optimizer,
                    options.critic_learning_rate.value_or(options.schedule.learning_rate));
  }

  MemoryNeeds memory_needs() const override {
    MemoryNeeds needs = Rl::memory_needs();
    if (critic_) needs.models.push_back(&critic_->model());
    return needs;
  }

  void start() override {
    Rl::start();
    if (critic_) critic_->start();
    kl_coefficient_ = own_.kl_coef;
  }

  void carry_position(const Archive& archive) override {
    Rl::carry_position(archive);
    // A fixed coefficient is an option, which a resumed run may change.
    if (own_.adap_kl_ctrl) archive.value("kl_coefficient", kl_coefficient_);
  }

  void carry_tensors(const Archive& archive) override {
    Rl::carry_tensors(archive);
    if (critic_) critic_->carry(archive["critic"], /*is_policy=*/false);
  }

  void carry_other_weights(const Archive& archive) override {
    optimizer_.carry_weights(archive["policy"], /*is_policy=*/true);
    if (critic_) critic_->carry_weights(archive["critic"], /*is_policy=*/false);
  }

 private:
  Lesson study(const Occasion& occasion) override {
    Lesson lesson{.experience = collector_.sample(occasion)};
    Experience& experience = lesson.experience;
    const Tensor reference = start_reference(occasion, experience);
    const Tensor flat_values = start_values(occasion.runner, experience);
    collector_.judge(occasion, experience);
    lesson.metrics = collector_.metrics(experience);

    const Tensor scores = collector_.total(experience) -
                          own_.missing_eos_penalty.value_or(0) * experience.stopped().logical_not();
    const Tensor mask = experience.layout().mask() * scores.isnan().logical_not().unsqueeze(1);
    Tensor rewards = on_last_token(scores.nan_to_num(), mask);
    if (reference.defined()) {
      const Tensor log_ratios = experience.sampled_log_probs() - by_episode(experience, reference);
      rewards = rewards - kl_penalties(log_ratios, mask, occasion.mode(), lesson.metrics);
    }
    lesson.metrics["objective/scores"] = number(scores.nanmean());
    lesson.metrics["objective/rlhf_reward"] = mean_of(rewards.sum(1));
    if (own_.whiten_rewards) rewards = whiten(rewards, mask, /*keep_mean=*/true);

    const Tensor values = by_episode(experience, flat_values);
    const Tensor advantages = generalised_advantages(rewards, values, mask, own_.gamma, own_.lam);
    lesson.targets = {
        .advantages = whiten(advantages, mask), .old_values = values, .returns = advantages + values};
    return lesson;
  }

  Tensor start_values(Runner& runner, const Experience& experience) const {
    const Meter::Span phase = runner.meter().phase("score");
    return runner
        .values(critic_ ? critic_->model() : policy(), experience.sequences,
                critic_ ? nullptr : experience.tape)
        .squeeze(1);
  }

  /// Each token's penalty. In training, an adaptive coefficient then moves towards the target for the next
  /// rollout.
  Tensor kl_penalties(const Tensor& log_ratios, const Tensor& mask, Mode mode, Metrics& metrics) {
    const Tensor kl = estimate_kl(own_.kl_estimator, log_ratios) * mask;
    const double coefficient = kl_coefficient_;
    const double per_sequence = number(kl.sum() / mask.any(1).sum().clamp_min(1));
    metrics["kl"] = number(kl.sum() / mask.sum().clamp_min(1));
    metrics["objective/kl"] = per_sequence;
    metrics["objective/kl_coef"] = coefficient;
    metrics["objective/non_score_reward"] = -coefficient * per_sequence;
    if (own_.adap_kl_ctrl && mode == Mode::learn) {
      const double error = std::clamp(per_sequence / own_.kl_target - 1, -0.2, 0.2);
      kl_coefficient_ *= 1 + error * static_cast<double>(mask.size(0)) / own_.kl_horizon;
    }
    return coefficient * kl;
  }

  Metrics teach_others(Runner& runner, const Lesson& lesson, const std::vector<Draw>& draws,
                       Step* step) override {
    if (!critic_) return {};
    Metrics metrics = lesson.teach_critic(runner, critic_->model(), own_.vf_coef, own_.cliprange_value, draws,
                                          step ? Mode::learn : Mode::evaluate);
    if (step) metrics["critic/grad_norm"] = step->update_quietly(*critic_, metrics.at("loss"));
    return metrics;
  }

  PpoOptions own_;
  std::optional<Optimizer> critic_;
  double kl_coefficient_;
};

}  // namespace

void PpoOptions::visit(OptionVisitor& visit) {
  MiniBatchOptions::visit(visit);
  visit("total_episodes", total_episodes);
  visit("kl_coef", kl_coef);
  visit("kl_estimator", kl_estimator);
  visit("adap_kl_ctrl", adap_kl_ctrl);
  visit("kl_target", kl_target);
  visit("kl_horizon", kl_horizon);
  visit("cliprange_value", cliprange_value);
  visit("vf_coef", vf_coef);
  visit("gamma", gamma);
  visit("lam", lam);
  visit("whiten_rewards", whiten_rewards);
  visit("missing_eos_penalty", missing_eos_penalty);
  visit("critic_learning_rate", critic_learning_rate);
}

void PpoOptions::check() const {
  MiniBatchOptions::check();
  require_at_least("total_episodes", total_episodes.value_or(1), 1);
  require_at_least("kl_coef", kl_coef, 0);
  require_one_of("kl_estimator", kl_estimator, {"k1", "k2", "k3"});
  require(!adap_kl_ctrl || kl_coef > 0, "adap_kl_ctrl scales kl_coef, which must then start above 0.");
  require_positive("kl_target", kl_target);
  require_positive("kl_horizon", kl_horizon);
  require_at_least("cliprange_value", cliprange_value, 0);
  require_at_least("vf_coef", vf_coef, 0);
  require_between("gamma", gamma, 0, 1);
  require_between("lam", lam, 0, 1);
  require_at_least("critic_learning_rate", critic_learning_rate.value_or(0), 0);
}

std::unique_ptr<Algorithm> make_algorithm(const PpoOptions& options, const Models& models) {
  PpoOptions settled = options;
  if (options.total_episodes && options.max_steps <= 0) {
    settled.max_steps = divide_up(*options.total_episodes, options.rollout_completions());
  }
  return std::make_unique<Ppo>(settled, models);
}

}  // namespace burnish
