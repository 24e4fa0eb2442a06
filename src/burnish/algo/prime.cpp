#include "burnish/algo/prime.h"

#include "burnish/algo/advantages.h"
#include "burnish/algo/ppo_style_algorithm.h"

namespace burnish {
namespace {

/// How many prompts are sampled for each that is kept.
int64_t oversampling(const PrimeOptions& options) {
  return options.filter_accuracy || options.filter_truncate ? options.oversample_factor : 1;
}

OptimizerOptions reward_model_optimizer(const PrimeOptions& options) {
  OptimizerOptions optimizer = options.optimizer;
  optimizer.weight_decay = 0;
  optimizer.max_grad_norm = options.prm_max_grad_norm;
  return optimizer;
}

class Prime final : public PpoStyleAlgorithm {
 public:
  Prime(const PrimeOptions& options, const Models& models)
      : PpoStyleAlgorithm(options, models, Reference(),
                          make_clipped_loss(proximal_loss_options(options), models.policy_loss),
                          /*can_use_tape=*/oversampling(options) == 1 && options.num_mini_batches == 1),
        options_(options),
        reward_model_(add_trained_model({"reward_model", *models.reward_model,
                                         state_->optimizers["reward_model"], reward_model_optimizer(options),
                                         options.prm_learning_rate, /*follows_lr_schedule=*/false})),
        reward_reference_({.policy = *models.reward_model,
                           .reference = models.reference,
                           .mesh = models.mesh,
                           .state = state_},
                          /*needed=*/true) {}

  BatchShape batch_shape() const override {
    BatchShape shape = RlAlgorithm::batch_shape();
    shape.rows *= oversampling(options_);
    return shape;
  }

  MemoryNeeds memory_needs() const override {
    MemoryNeeds needs = reward_reference_.added_to(RlAlgorithm::memory_needs());
    needs.generated_tokens *= oversampling(options_);
    return needs;
  }

  void serialize_tensors(const Archive& archive) override {
    RlAlgorithm::serialize_tensors(archive);
    reward_reference_.serialize(archive["reward_reference"]);
  }

 private:
  void score(const RolloutRequest& request, RolloutBatch& batch) override {
    compute_rewards(request, batch);
    if (request.mode() == Mode::train && oversampling(options_) > 1) batch = filtered(batch);
    batch.loss_inputs.old_log_probs = batch.sampled_log_probs();
    batch.process_rewards = implicit_rewards(request, batch);
  }

  void estimate_advantages(RolloutBatch& batch, Mode /*mode*/) override {
    const Tensor mask = batch.layout().mask();
    const Tensor outcome = leave_one_out(reward_manager_.total(batch), batch.group_size);
    const Tensor rewards =
        options_.reward_dpo_coef * process_advantages(batch.process_rewards, mask, batch.group_size) +
        options_.reward_gt_coef * on_last_token(outcome, mask);
    // An evaluation may have groups of one, which have no baseline.
    batch.loss_inputs.advantages = whiten(reward_to_go(rewards.nan_to_num(0, 0, 0), mask, 1), mask);
  }

  Tensor accuracies(const RolloutBatch& batch) const {
    Tensor rewards = reward_manager_.task_reward(batch);
    const std::vector<float> values = to_vector<float>(rewards);
    for (int64_t index = 0; index < batch.size(); ++index) {
      require(
          values[index] >= 0 && values[index] <= 1,
          "PRIME takes the reward as an accuracy from 0 to 1, but a completion of row {} got {}. Scale the "
          "reward functions, or set reward_weights.",
          batch.dataset_rows[index], values[index]);
    }
    return rewards;
  }

  /// Prefers groups whose accuracy is within the bounds and that have no truncated completion. Others fill
  /// the rest of the batch.
  RolloutBatch filtered(const RolloutBatch& sampled) const {
    Tensor passes = at::ones({sampled.groups()}, at::kBool);
    if (options_.filter_accuracy) {
      const Tensor means = accuracies(sampled).view({-1, sampled.group_size}).mean(1);
      passes &= (means >= options_.accuracy_lower_bound) & (means <= options_.accuracy_upper_bound);
    }
    if (options_.filter_truncate) passes &= sampled.stopped().view({-1, sampled.group_size}).all(1);
    RolloutBatch kept{.metrics = sampled.metrics};
    kept.append_groups(sampled, passes, rollout_prompts(options_));
    return kept;
  }

  /// Trains the reward model to predict the outcomes, and returns its reward for each token. As in verl, it
  /// takes the mini-batches in order, with one update each at a constant learning rate.
  Tensor implicit_rewards(const RolloutRequest& request, RolloutBatch& batch) {
    const auto log_probs_of = [&](const Model& model, std::span<const Sequence> sequences) {
      const Profiler::Span phase = request.runner.profiler().phase("score");
      return request.runner.score(model, sequences).log_probs;
    };
    const int64_t count = request.step ? options_.num_mini_batches : 1;
    const int64_t size = batch.size() / count;
    const auto mini_batch = [&](int64_t index) {
      return std::span(batch.sequences).subspan(index * size, size);
    };
    const Tensor labels = accuracies(batch).to(reward_model_.model.device());

    // Both models score the same mini-batches, so that their rounding errors cancel while their weights are
    // equal.
    std::vector<Tensor> references;
    std::vector<Tensor> log_probs;
    for (int64_t index = 0; index < count; ++index) {
      references.push_back(log_probs_of(*reward_reference_.model(), mini_batch(index)));
      const ModelOutput output = reward_model_pass(request, mini_batch(index),
                                                   labels.narrow(0, index * size, size), references.back());
      log_probs.push_back(output.outputs.log_probs);
      const double loss = number(output.loss);
      batch.metrics["prm/loss"] += loss / static_cast<double>(count);
      if (request.step) batch.metrics["prm/grad_norm"] = request.step->update(reward_model_, loss);
    }
    for (int64_t index = 0; request.step && options_.prm_update == "before" && index < count; ++index)
      log_probs[index] = log_probs_of(reward_model_.model, mini_batch(index));
    return options_.prm_beta * batch.padded(at::cat(log_probs) - at::cat(references));
  }

  ModelOutput reward_model_pass(const RolloutRequest& request, std::span<const Sequence> sequences,
                                const Tensor& labels, const Tensor& reference) const {
    const Profiler::Span phase = request.runner.profiler().phase("train");
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      const Tensor logits =
          options_.prm_beta * chunk.by_sequence.sum(outputs.log_probs - chunk.outputs.of(reference));
      return at::binary_cross_entropy_with_logits(logits, chunk.sequences.of(labels), {}, {},
                                                  at::Reduction::Sum) /
             std::ssize(sequences);
    };
    return request.runner.run(reward_model_.model, sequences, {.compute = loss, .per_token = false},
                              request.mode());
  }

  PrimeOptions options_;
  const TrainedModel& reward_model_;
  Reference reward_reference_;
};

}  // namespace

void PrimeOptions::check() const {
  ProximalOptions::check();
  require_group(*this, "PRIME");
  require_one_of("prm_update", prm_update, {"before", "after"});
  require_at_least("prm_learning_rate", prm_learning_rate, 0);
  require_positive("prm_beta", prm_beta);
  require_between("accuracy_lower_bound", accuracy_lower_bound, 0, 1);
  require_between("accuracy_upper_bound", accuracy_upper_bound, accuracy_lower_bound, 1);
  require_at_least("oversample_factor", oversample_factor, 1);
}

std::unique_ptr<Algorithm> make_algorithm(const PrimeOptions& options, const Models& models) {
  require(models.reward_model != nullptr && models.reward_model != &models.policy,
          "PRIME needs a reward model apart from its policy.");
  require_language_head(*models.reward_model, "PRIME's reward model");
  require(models.reward_model->weights().dtype() == at::kFloat,
          "PRIME's reward model must compute in float32: its rewards are differences between nearly equal "
          "log-probabilities, which bfloat16 rounds away.");
  require_same_vocabulary(models.policy, *models.reward_model, "PRIME's reward model");
  return std::make_unique<Prime>(options, models);
}

}  // namespace burnish
