#include "burnish/algo/mini_batched.h"

#include <numeric>

namespace burnish {

void MiniBatchOptions::visit(OptionVisitor& visit) {
  RlOptions::visit(visit);
  visit("num_ppo_epochs", num_ppo_epochs);
  visit("num_mini_batches", num_mini_batches);
  visit("cliprange", cliprange);
  visit("epsilon_high", epsilon_high);
  visit("clip_ratio_c", clip_ratio_c);
  visit("entropy_coef", entropy_coef);
}

void MiniBatchOptions::check() const {
  RlOptions::check();
  require_at_least("num_ppo_epochs", num_ppo_epochs, 1);
  require_at_least("num_mini_batches", num_mini_batches, 1);
  require(rollout_completions() % num_mini_batches == 0,
          "A rollout has {} completions, which must be a multiple of num_mini_batches, {}.",
          rollout_completions(), num_mini_batches);
  require_at_least("cliprange", cliprange, 0);
  require_at_least("epsilon_high", epsilon_high.value_or(0), 0);
  require(clip_ratio_c.value_or(2) > 1, "clip_ratio_c must be above 1, or unset for no dual clip.");
}

PolicyLoss MiniBatchOptions::policy_loss() const {
  return {.epsilon_low = cliprange,
          .epsilon_high = epsilon_high.value_or(cliprange),
          .dual_clip = clip_ratio_c,
          .entropy_coefficient = entropy_coef,
          .temperature = static_cast<float>(generation.temperature)};
}

MiniBatched::MiniBatched(const MiniBatchOptions& options, const Models& models, Reference reference,
                         const PolicyLoss& loss, bool fills_tape)
    : Rl(options, models, std::move(reference), loss, fills_tape),
      epochs_(options.num_ppo_epochs),
      mini_batches_(options.num_mini_batches) {}

Metrics MiniBatched::step(Step& step) {
  Lesson lesson = next_lesson(step);
  const int64_t size = lesson.experience.size() / mini_batches_;
  MetricMeans means;
  double last_norm = 0;
  for (int64_t epoch = 0; epoch < epochs_; ++epoch) {
    const std::vector<int64_t> order = shuffled(lesson);
    for (int64_t batch = 0; batch < mini_batches_; ++batch) {
      const Metrics metrics = teach(step.runner, lesson, std::span(order).subspan(batch * size, size), &step);
      means.add(metrics);
      last_norm = step.update(optimizer_, metrics.at("loss"));
      lesson.is_fresh = false;
    }
  }
  lesson.metrics.merge(means.means());
  lesson.metrics["grad_norm"] = last_norm;
  return lesson.metrics;
}

Metrics MiniBatched::examine(Runner& runner, const Lesson& lesson) {
  std::vector<int64_t> all(lesson.experience.size());
  std::iota(all.begin(), all.end(), 0);
  return teach(runner, lesson, all, nullptr);
}

Metrics MiniBatched::teach(Runner& runner, const Lesson& lesson, std::span<const int64_t> episodes,
                           Step* step) {
  // An episode to which no reward function applies says nothing of the policy or of values.
  const std::vector<int64_t> unscored = to_vector<int64_t>(lesson.experience.rewards.isnan().all(1));
  size_t tokens = 0;
  for (const int64_t episode : episodes)
    tokens += unscored[episode] ? 0 : lesson.experience.sequences[episode].outputs.size();
  std::vector<Draw> draws;
  for (const int64_t episode : episodes) {
    const float weight = unscored[episode] ? 0 : 1 / static_cast<float>(std::max<size_t>(tokens, 1));
    draws.push_back({episode, weight, weight});
  }
  Metrics metrics = lesson.teach_policy(runner, policy(), loss_, draws, step ? Mode::learn : Mode::evaluate);
  for (const auto& [name, value] : teach_others(runner, lesson, draws, step)) metrics[name] += value;
  return metrics;
}

}  // namespace burnish
