#include "burnish/algo/ppo.h"

#include "burnish/algo/advantages.h"
#include "burnish/algo/ppo_style_algorithm.h"
#include "burnish/core/numbers.h"

namespace burnish {
namespace {

std::unique_ptr<PolicyLoss> ppo_loss(const PpoOptions& options, const Models& models) {
  ClippedLossOptions loss = proximal_loss_options(options);
  loss.value_coefficient = models.critic == nullptr ? options.vf_coef : 0;
  loss.value_clip = options.cliprange_value;
  return make_clipped_loss(loss, models.policy_loss);
}

class Ppo final : public PpoStyleAlgorithm {
 public:
  Ppo(const PpoOptions& options, const Models& models)
      : PpoStyleAlgorithm(options, models, Reference(models, options.kl_coef != 0), ppo_loss(options, models),
                          /*can_use_tape=*/models.critic == nullptr || options.num_mini_batches == 1),
        options_(options),
        kl_coefficient_(options.kl_coef) {
    if (models.critic == nullptr) {
      require(policy().heads().has_values(), "PPO needs a policy with a value head, or a separate critic.");
      require(!options.critic_learning_rate,
              "critic_learning_rate is for a separate critic: set value_model_path too.");
      return;
    }
    require_one_score(*models.critic, "PPO's critic");
    require(models.critic->config().vocabulary >= policy().config().vocabulary,
            "PPO's critic has a smaller vocabulary than the policy. They must share a tokenizer.");
    critic_ = &add_trained_model({"critic", *models.critic, state_->optimizers["critic"], options.optimizer,
                                  options.critic_learning_rate.value_or(options.schedule.learning_rate)});
  }

  void start() override {
    RlAlgorithm::start();
    kl_coefficient_ = options_.kl_coef;
  }

  void serialize_progress(const Archive& archive) override {
    RlAlgorithm::serialize_progress(archive);
    // A fixed coefficient is an option, which a resumed run may change.
    if (options_.adap_kl_ctrl) archive.value("kl_coefficient", kl_coefficient_);
  }

 private:
  void score(const RolloutRequest& request, RolloutBatch& batch) override {
    const Tensor values = predict_values(request.runner, batch);
    RlAlgorithm::score(request, batch);
    batch.loss_inputs.old_values = batch.padded(values);
  }

  void estimate_advantages(RolloutBatch& batch, Mode mode) override {
    LossInputs& inputs = batch.loss_inputs;
    const Tensor scores = reward_manager_.total(batch) -
                          options_.missing_eos_penalty.value_or(0) * batch.stopped().logical_not();
    const Tensor mask = batch.layout().mask() * scores.isnan().logical_not().unsqueeze(1);
    Tensor rewards = on_last_token(scores.nan_to_num(), mask);
    if (inputs.reference_log_probs.defined())
      rewards = rewards -
                kl_penalties(inputs.old_log_probs - inputs.reference_log_probs, mask, mode, batch.metrics);
    batch.metrics["objective/scores"] = number(scores.nanmean());
    batch.metrics["objective/rlhf_reward"] = mean_of(rewards.sum(1));
    if (options_.whiten_rewards) rewards = whiten(rewards, mask, /*keep_mean=*/true);

    const Tensor advantages = gae(rewards, inputs.old_values, mask, options_.gamma, options_.lam);
    inputs.advantages = whiten(advantages, mask);
    inputs.returns = advantages + inputs.old_values;
  }

  Metrics critic_pass(ModelRunner& runner, const RolloutBatch& batch,
                      const std::vector<WeightedEpisode>& episodes, Step* step) override {
    if (critic_ == nullptr) return {};
    Metrics metrics = value_loss_pass(runner, batch, episodes, step ? Mode::train : Mode::evaluate);
    if (step) metrics["critic/grad_norm"] = step->update(*critic_, metrics.at("loss"));
    return metrics;
  }

  Tensor predict_values(ModelRunner& runner, const RolloutBatch& batch) const {
    const Profiler::Span phase = runner.profiler().phase("score");
    return runner.values(critic_ ? critic_->model : policy(), batch.sequences, critic_ ? nullptr : batch.tape)
        .squeeze(1);
  }

  /// Returns each token's KL penalty. In training it also adapts the coefficient for the next rollout.
  Tensor kl_penalties(const Tensor& log_ratios, const Tensor& mask, Mode mode, Metrics& metrics) {
    const Tensor kl = estimate_kl(options_.kl_estimator, log_ratios) * mask;
    const double coefficient = kl_coefficient_;
    const double per_sequence = number(kl.sum() / mask.any(1).sum().clamp_min(1));
    metrics["kl"] = number(kl.sum() / mask.sum().clamp_min(1));
    metrics["objective/kl"] = per_sequence;
    metrics["objective/kl_coef"] = coefficient;
    metrics["objective/non_score_reward"] = -coefficient * per_sequence;
    if (options_.adap_kl_ctrl && mode == Mode::train) {
      const double error = std::clamp(per_sequence / options_.kl_target - 1, -0.2, 0.2);
      kl_coefficient_ *=
          1 + error * static_cast<double>(mask.size(0)) / static_cast<double>(options_.kl_horizon);
    }
    return coefficient * kl;
  }

  Metrics value_loss_pass(ModelRunner& runner, const RolloutBatch& batch,
                          std::vector<WeightedEpisode> episodes, Mode mode) const {
    const Profiler::Span phase = runner.profiler().phase("train");
    sort_by_index(episodes);
    const MiniBatch mini_batch(batch, episodes);
    const LossInputs inputs =
        mini_batch.inputs.map([&](const Tensor& values) { return values.to(critic_->model.device()); });
    const double clip = options_.cliprange_value;
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      const LossInputs part = inputs.map([&](const Tensor& values) { return chunk.outputs.of(values); });
      return options_.vf_coef * (value_losses(outputs.values.squeeze(1), part, clip) * part.weights).sum();
    };
    const ModelOutput output = runner.run(critic_->model, mini_batch.sequences, {.compute = loss}, mode);
    return {{"loss", number(output.loss)},
            {"loss/value_avg", mean_of(value_losses(output.outputs.values.squeeze(1), inputs, clip))}};
  }

  PpoOptions options_;
  const TrainedModel* critic_ = nullptr;
  double kl_coefficient_;
};

}  // namespace

void PpoOptions::check() const {
  ProximalOptions::check();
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
  PpoOptions resolved = options;
  if (options.total_episodes && options.max_steps <= 0)
    resolved.max_steps = divide_up(*options.total_episodes, rollout_completions(options));
  return std::make_unique<Ppo>(resolved, models);
}

}  // namespace burnish
