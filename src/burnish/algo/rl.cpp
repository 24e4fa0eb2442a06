#include "burnish/algo/rl.h"

#include <ATen/CPUGeneratorImpl.h>

#include "burnish/train/evaluation.h"

namespace burnish {
namespace {

PromptDataset& as_prompts(Dataset& dataset) {
  auto* prompts = dynamic_cast<PromptDataset*>(&dataset);
  require(prompts != nullptr, "An RL trainer needs a dataset that gives rewards.");
  return *prompts;
}

/// Each judged completion's advantage, as the mean over its tokens, or 0 if it is masked.
std::vector<float> advantages_as_judged(const Lesson& lesson, int64_t judged) {
  const Experience& experience = lesson.experience;
  const Tensor lengths = experience.layout().lengths();
  const Tensor sums = (lesson.targets.advantages * experience.layout().mask()).sum(1);
  const std::vector<float> means = to_vector<float>(sums / lengths.clamp_min(1));
  std::vector<float> values(judged, NAN);
  for (int64_t episode = 0; episode < experience.size(); ++episode) {
    if (experience.places[episode] >= 0) values[experience.places[episode]] = means[episode];
  }
  return values;
}

}  // namespace

Rl::Rl(const RlOptions& options, const Models& models, Reference reference, const PolicyLoss& loss,
       bool fills_tape)
    : state_(models.state),
      options_(options),
      loss_(loss),
      optimizer_(models.policy, state_->policy_optimizer, options.optimizer, options.schedule.learning_rate),
      reference_(std::move(reference)),
      collector_(models.policy, options_, fills_tape) {
  require_language_head(models.policy, "The policy");
}

Cadence Rl::cadence() const {
  const bool shuffles = options_.shuffle_dataset && options_.train_sampling_strategy == "random";
  const int64_t group = options_.num_generations_eval.value_or(options_.generation.num_generations);
  // Generation is fast only for many sequences, so an evaluation takes at least as many as a rollout.
  const int64_t evaluated = std::max(options_.per_device_eval_batch_size, options_.rollout_completions());
  return {.rows = options_.rollout_prompts(),
          .evaluation_rows = std::max<int64_t>(evaluated / group, 1),
          .order = {.kind = shuffles ? RowOrder::Kind::continued : RowOrder::Kind::sequential,
                    .seed = options_.data_seed.value_or(options_.seed)}};
}

MemoryNeeds Rl::memory_needs() const {
  return {.models = with_reference({&policy()}, reference_),
          .generated_tokens = options_.rollout_completions() * options_.generation.max_completion_length,
          .fills_tape = collector_.fills_tape()};
}

void Rl::start() {
  optimizer_.start();
  collector_.start();
  shuffles_ = 0;
}

void Rl::carry_position(const Archive& archive) {
  collector_.carry(archive);
  archive.value("shuffles", shuffles_);
}

void Rl::carry_tensors(const Archive& archive) {
  optimizer_.carry(archive["policy"], /*is_policy=*/true);
  reference_.carry(archive["reference"]);
}

Occasion Rl::next_occasion(Step& step) const {
  const int64_t rows = cadence().rows;
  return {step.runner, as_prompts(step.feed.dataset()), step.take(rows, rows), &step};
}

Lesson Rl::study_and_tell(const Occasion& occasion) {
  Lesson lesson = study(occasion);
  lesson.targets.old_log_probs = lesson.experience.sampled_log_probs();
  lesson.temperature = loss_.temperature;
  occasion.dataset.advantages(
      advantages_as_judged(lesson, std::ssize(occasion.prompts) * lesson.experience.group));
  return lesson;
}

Lesson Rl::next_lesson(Step& step) {
  return study_and_tell(next_occasion(step));
}

Metrics Rl::evaluate(Runner& runner, Dataset& dataset) {
  EvaluationMetrics metrics;
  for_each_batch(dataset, cadence().evaluation_rows, [&](const std::vector<Example>& examples) {
    Lesson lesson = study_and_tell({runner, as_prompts(dataset), examples});
    lesson.metrics.merge(examine(runner, lesson));
    const double tokens = number(lesson.experience.layout().lengths().sum());
    Metrics counts{{"entropy", tokens}, {"kl", tokens}};
    // A batch in which no completion stopped says nothing of those that did.
    const double stopped = number(lesson.experience.stopped().sum());
    for (const char* name : {"mean", "min", "max"})
      counts[fmt::format("completions/{}_terminated_length", name)] = stopped;
    metrics.add(lesson.metrics, examples.size(), counts);
  });
  Metrics totals = metrics.totals();
  for (const char* name : {"mean", "min", "max"})
    totals.emplace(fmt::format("completions/{}_terminated_length", name), 0);
  return totals;
}

Tensor Rl::start_reference(const Occasion& occasion, const Experience& experience) const {
  if (reference_.model() == nullptr) return {};
  const Meter::Span phase = occasion.runner.meter().phase("score");
  return occasion.runner.score(*reference_.model(), experience.sequences, loss_.temperature).log_probs;
}

std::vector<int64_t> Rl::shuffled(const Lesson& lesson) {
  const RandomKey key = derive_key(purpose_key(options_.seed, Purpose::shuffling), shuffles_++);
  return to_vector<int64_t>(
      at::randperm(lesson.experience.size(), at::detail::createCPUGenerator(key), at::kLong));
}

Tensor by_episode(const Experience& experience, const Tensor& flat) {
  return flat.defined() ? experience.layout().pad(flat.to(at::kCPU)) : flat;
}

}  // namespace burnish
