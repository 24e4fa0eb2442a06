#include "burnish/algo/replaying.h"

#include <numeric>

namespace burnish {

void ReplayOptions::visit(OptionVisitor& visit) {
  RlOptions::visit(visit);
  reference.visit(visit);
  visit("beta", beta);
  visit("num_iterations", num_iterations);
  visit("epsilon", epsilon);
  visit("epsilon_high", epsilon_high);
}

void ReplayOptions::check() const {
  RlOptions::check();
  reference.check();
  require_at_least("beta", beta, 0);
  require_at_least("num_iterations", num_iterations, 1);
  require_at_least("epsilon", epsilon, 0);
  require_at_least("epsilon_high", epsilon_high.value_or(0), 0);
  require(!reference.sync_ref_model || beta != 0,
          "sync_ref_model needs a reference, and with beta 0 there is none.");
}

Replaying::Replaying(const ReplayOptions& options, const Models& models, const PolicyLoss& loss,
                     bool fills_tape)
    : Rl(options, models, Reference(models, options.beta != 0, options.reference), loss,
         fills_tape && options.gradient_accumulation_steps >= options.rollout_batches()),
      iterations_(options.num_iterations) {}

Cadence Replaying::cadence() const {
  Cadence cadence = Rl::cadence();
  cadence.batches = options_.rollout_batches() * iterations_;
  cadence.batches_per_step = options_.gradient_accumulation_steps;
  return cadence;
}

void Replaying::start() {
  Rl::start();
  queue_.clear();
  served_ = 0;
}

void Replaying::carry_position(const Archive& archive) {
  Rl::carry_position(archive);
  archive.value("batches_served", served_);
  archive.value("batches_waiting", queue_);
  if (queue_.empty()) return;
  if (archive.is_loading()) lesson_ = std::make_shared<Lesson>(Lesson{.temperature = loss_.temperature});
  lesson_->carry(archive["rollout"]);
}

std::vector<Replaying::Portion> Replaying::next_portions(Step& step) {
  std::vector<Portion> portions;
  for (int64_t left = step.batches; left > 0;) {
    if (queue_.empty()) {
      // The next rollout takes the tape over.
      if (lesson_) lesson_->experience.tape = nullptr;
      lesson_ = std::make_shared<Lesson>(next_lesson(step));
      queue_batches();
    }
    if (loss_.kl_coefficient != 0 && !lesson_->targets.reference_log_probs.defined()) {
      // The rollout is from before beta rose from 0.
      const Experience& experience = lesson_->experience;
      const Scores scores =
          step.runner.score(*reference_.model(), experience.sequences, lesson_->temperature);
      lesson_->targets.reference_log_probs = by_episode(experience, scores.log_probs);
    }
    Portion& portion = portions.emplace_back(Portion{.lesson = lesson_});
    for (; left > 0 && !queue_.empty(); --left, ++served_, queue_.pop_front()) {
      add_draws(portion.draws, *lesson_, queue_.front(), 1 / static_cast<float>(step.batches));
    }
  }
  return portions;
}

Metrics Replaying::step(Step& step) {
  std::vector<Portion> portions = next_portions(step);
  const auto teach_all = [&] {
    for (Portion& portion : portions) {
      portion.metrics =
          portion.lesson->teach_policy(step.runner, policy(), loss_, portion.draws, Mode::learn);
    }
  };
  step.runner.retrying(teach_all, &policy());

  MetricMeans means;
  Metrics metrics{{"loss", 0}, {"num_tokens", 0}};
  for (Portion& portion : portions) {
    // A rollout's own metrics are logged once, with its first update.
    if (std::exchange(portion.lesson->is_fresh, false)) portion.metrics.merge(portion.lesson->metrics);
    for (auto& [name, sum] : metrics) sum += portion.metrics[name];
    means.add(portion.metrics);
  }
  metrics.merge(means.means());
  metrics["grad_norm"] = step.update(optimizer_, metrics.at("loss"));
  reference_.follow(step.number, step.runner.mesh());
  return metrics;
}

Metrics Replaying::examine(Runner& runner, const Lesson& lesson) {
  EpisodeBatch all(lesson.experience.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<Draw> draws;
  add_draws(draws, lesson, all, 1);
  return lesson.teach_policy(runner, policy(), loss_, draws, Mode::evaluate);
}

void Replaying::queue_batches() {
  const int64_t size = options_.per_device_train_batch_size;
  const int64_t batches = options_.rollout_batches();
  const std::vector<int64_t> order = shuffled(*lesson_);

  // TRL sorts by length the episodes of batches that fall in the same steps. That decides which share a
  // batch, and so their weights in a loss that is a mean over each batch's tokens.
  std::vector<std::tuple<int64_t, size_t, int64_t>> keys;
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    int64_t steps = 0;
    for (int64_t iteration = 0; iteration < iterations_; ++iteration) {
      steps += (served_ + iteration * batches + place / size) / options_.gradient_accumulation_steps;
    }
    keys.emplace_back(steps, lesson_->experience.sequences[order[place]].outputs.size(), place);
  }
  std::sort(keys.begin(), keys.end());

  for (int64_t batch = 0; batch < batches * iterations_; ++batch) {
    EpisodeBatch& episodes = queue_.emplace_back(size);
    for (int64_t index = 0; index < size; ++index)
      episodes[index] = order[std::get<2>(keys[batch % batches * size + index])];
  }
}

void Replaying::add_draws(std::vector<Draw>& draws, const Lesson& lesson, const EpisodeBatch& batch,
                          float share) const {
  const std::vector<Sequence>& sequences = lesson.experience.sequences;
  Counts counts{.episodes_in_batch = static_cast<float>(batch.size())};
  for (const int64_t episode : batch) counts.batch += static_cast<float>(sequences[episode].outputs.size());
  counts.batch = std::max(counts.batch, 1.0F);
  for (const Sequence& sequence : sequences) counts.mean_batch += static_cast<float>(sequence.outputs.size());
  counts.mean_batch =
      std::max(counts.mean_batch, 1.0F) * counts.episodes_in_batch / static_cast<float>(sequences.size());
  for (const int64_t episode : batch) {
    counts.episode = std::max(static_cast<float>(sequences[episode].outputs.size()), 1.0F);
    draws.push_back({episode, share * token_weight(counts), share / counts.batch});
  }
}

}  // namespace burnish
