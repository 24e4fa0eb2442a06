#include "burnish/algo/prime.h"

#include "burnish/algo/advantages.h"

namespace burnish {
namespace {

OptimizerOptions reward_model_optimizer(const PrimeOptions& options) {
  OptimizerOptions own = options.optimizer;
  own.weight_decay = 0;
  own.max_grad_norm = options.prm_max_grad_norm;
  return own;
}

class Prime final : public MiniBatched {
 public:
  Prime(const PrimeOptions& options, const Models& models)
      : MiniBatched(options, models, Reference(), options.policy_loss(),
                    /*fills_tape=*/options.oversampling() == 1 && options.num_mini_batches == 1),
        own_(options),
        reward_model_(*models.second, state_->second_optimizer, reward_model_optimizer(options),
                      options.prm_learning_rate),
        reward_reference_({*models.second, models.reference, nullptr, models.mesh, state_}, /*needed=*/true) {
  }

  Cadence cadence() const override {
    Cadence cadence = Rl::cadence();
    cadence.rows *= own_.oversampling();
    return cadence;
  }

  MemoryNeeds memory_needs() const override {
    MemoryNeeds needs = Rl::memory_needs();
    needs.models = with_reference({&policy(), &reward_model_.model()}, reward_reference_);
    needs.generated_tokens *= own_.oversampling();
    return needs;
  }

  void start() override {
    Rl::start();
    reward_model_.start();
  }

  void carry_tensors(const Archive& archive) override {
    Rl::carry_tensors(archive);
    reward_model_.carry(archive["reward_model"], /*is_policy=*/false);
    reward_reference_.carry(archive["reward_reference"]);
  }

  void carry_other_weights(const Archive& archive) override {
    reward_model_.carry_weights(archive["reward_model"], /*is_policy=*/false);
  }

 private:
  Lesson study(const Occasion& occasion) override {
    Lesson lesson{.experience = collector_.sample(occasion)};
    Experience& experience = lesson.experience;
    collector_.judge(occasion, experience);
    lesson.metrics = collector_.metrics(experience);
    if (occasion.mode() == Mode::learn && own_.oversampling() > 1) experience = filtered(experience);

    const Tensor mask = experience.layout().mask();
    const Tensor implicit = implicit_rewards(occasion, experience, lesson.metrics);
    const Tensor outcome = leave_one_out(collector_.total(experience), experience.group);
    const Tensor rewards = own_.reward_dpo_coef * process_advantages(implicit, mask, experience.group) +
                           own_.reward_gt_coef * on_last_token(outcome, mask);
    // An evaluation may have groups of one, which have no baseline.
    lesson.targets.advantages = whiten(reward_to_go(rewards.nan_to_num(0, 0, 0), mask, 1), mask);
    return lesson;
  }

  Tensor accuracies(const Experience& experience) const {
    Tensor values = collector_.task_reward(experience);
    const std::vector<float> all = to_vector<float>(values);
    for (int64_t episode = 0; episode < experience.size(); ++episode) {
      require(
          all[episode] >= 0 && all[episode] <= 1,
          "PRIME takes the reward as an accuracy from 0 to 1, but a completion of row {} got {}. Scale the "
          "reward functions, or set reward_weights.",
          experience.rows[episode], all[episode]);
    }
    return values;
  }

  /// Groups of middling accuracy with no completion cut off come first, and others fill any places that are
  /// left.
  Experience filtered(const Experience& sampled) const {
    Tensor passes = at::ones({sampled.groups()}, at::kBool);
    if (own_.filter_accuracy) {
      const Tensor means = accuracies(sampled).view({-1, sampled.group}).mean(1);
      passes &= (means >= own_.accuracy_lower_bound) & (means <= own_.accuracy_upper_bound);
    }
    if (own_.filter_truncate) passes &= sampled.stopped().view({-1, sampled.group}).all(1);
    Experience kept;
    kept.append_groups(sampled, preferred_first(passes, own_.rollout_prompts()));
    return kept;
  }

  /// Trains the reward model to tell right from wrong, and returns its reward for each token. As in verl, it
  /// takes the mini-batches in order, with one update each at a constant learning rate.
  Tensor implicit_rewards(const Occasion& occasion, const Experience& experience, Metrics& metrics) {
    const auto log_probs_of = [&](const Model& scorer, std::span<const Sequence> sequences) {
      const Meter::Span phase = occasion.runner.meter().phase("score");
      return occasion.runner.score(scorer, sequences).log_probs;
    };
    const int64_t batches = occasion.step ? own_.num_mini_batches : 1;
    const int64_t size = experience.size() / batches;
    const auto mini_batch = [&](int64_t index) {
      return std::span(experience.sequences).subspan(index * size, size);
    };
    const Tensor labels = accuracies(experience).to(reward_model_.model().device());
    // Both models score the same batches, so that their rounding cancels while their weights are equal.
    std::vector<Tensor> references;
    std::vector<Tensor> log_probs;
    for (int64_t batch = 0; batch < batches; ++batch) {
      references.push_back(log_probs_of(*reward_reference_.model(), mini_batch(batch)));
      const Outcome outcome = fit_reward_model(occasion, mini_batch(batch),
                                               labels.narrow(0, batch * size, size), references.back());
      log_probs.push_back(outcome.scores.log_probs);
      const double loss = number(outcome.loss);
      metrics["prm/loss"] += loss / static_cast<double>(batches);
      if (occasion.step)
        metrics["prm/grad_norm"] = occasion.step->update_quietly(reward_model_, loss, /*factor=*/1);
    }
    for (int64_t batch = 0; occasion.step && own_.prm_update == "before" && batch < batches; ++batch)
      log_probs[batch] = log_probs_of(reward_model_.model(), mini_batch(batch));
    return own_.prm_beta * by_episode(experience, at::cat(log_probs) - at::cat(references));
  }

  Outcome fit_reward_model(const Occasion& occasion, std::span<const Sequence> sequences,
                           const Tensor& labels, const Tensor& reference) const {
    const Meter::Span phase = occasion.runner.meter().phase("train");
    const auto loss = [&](const Scores& scores, const Part& part) {
      const Tensor logits =
          own_.prm_beta * part.by_sequence.sum(scores.log_probs - part.outputs.of(reference));
      return at::binary_cross_entropy_with_logits(logits, part.sequences.of(labels), {}, {},
                                                  at::Reduction::Sum) /
             std::ssize(sequences);
    };
    return occasion.runner.run(reward_model_.model(), sequences, {.loss = loss, .per_token = false},
                               occasion.mode());
  }

  PrimeOptions own_;
  Optimizer reward_model_;
  Reference reward_reference_;
};

}  // namespace

void PrimeOptions::visit(OptionVisitor& visit) {
  MiniBatchOptions::visit(visit);
  visit("prm_update", prm_update);
  visit("prm_learning_rate", prm_learning_rate);
  visit("prm_beta", prm_beta);
  visit("prm_max_grad_norm", prm_max_grad_norm);
  visit("reward_dpo_coef", reward_dpo_coef);
  visit("reward_gt_coef", reward_gt_coef);
  visit("filter_accuracy", filter_accuracy);
  visit("filter_truncate", filter_truncate);
  visit("accuracy_lower_bound", accuracy_lower_bound);
  visit("accuracy_upper_bound", accuracy_upper_bound);
  visit("oversample_factor", oversample_factor);
}

void PrimeOptions::check() const {
  MiniBatchOptions::check();
  require_group("PRIME");
  require_one_of("prm_update", prm_update, {"before", "after"});
  require_at_least("prm_learning_rate", prm_learning_rate, 0);
  require_positive("prm_beta", prm_beta);
  require_between("accuracy_lower_bound", accuracy_lower_bound, 0, 1);
  require_between("accuracy_upper_bound", accuracy_upper_bound, accuracy_lower_bound, 1);
  require_at_least("oversample_factor", oversample_factor, 1);
}

std::unique_ptr<Algorithm> make_algorithm(const PrimeOptions& options, const Models& models) {
  require(models.second != nullptr && models.second != &models.policy,
          "PRIME needs a reward model apart from its policy.");
  require_language_head(*models.second, "PRIME's reward model");
  require(models.second->weights().dtype() == at::kFloat,
          "PRIME's reward model must compute in float32: its rewards are differences between nearly equal "
          "log-probabilities, which bfloat16 rounds away.");
  require_same_vocabulary(models.policy, *models.second, "PRIME's reward model");
  return std::make_unique<Prime>(options, models);
}

}  // namespace burnish
