#include "burnish/algo/group_algorithm.h"

#include <numeric>

namespace burnish {

void GroupOptions::check() const {
  RlOptions::check();
  reference.check();
  require_at_least("beta", beta, 0);
  require_at_least("num_iterations", num_iterations, 1);
  require_at_least("epsilon", epsilon, 0);
  require(!reference.sync_ref_model || beta != 0,
          "sync_ref_model needs a reference, and with beta 0 there is none.");
}

GroupAlgorithm::GroupAlgorithm(const GroupOptions& options, const Models& models,
                               std::unique_ptr<PolicyLoss> loss, bool can_use_tape)
    : RlAlgorithm(options, models, Reference(models, options.beta != 0, options.reference), std::move(loss),
                  can_use_tape && options.gradient_accumulation_steps >= rollout_batches(options)),
      iterations_(options.num_iterations) {}

void GroupAlgorithm::enqueue(RolloutBatch batch) {
  // The new rollout has overwritten the tape.
  for (const QueuedBatch& queued : queue_) queued.rollout->tape = nullptr;
  const auto rollout = std::make_shared<RolloutBatch>(std::move(batch));
  const int64_t size = rl_options_.per_device_train_batch_size;
  const int64_t batches = rollout_batches(rl_options_);
  const int64_t first_batch = batches_done_ + std::ssize(queue_);
  const std::vector<int64_t> order = shuffled_episodes(*rollout);

  // TRL sorts by length the episodes of batches that fall in the same steps. That decides which episodes
  // share a batch, and so their weights in a loss that is a mean over each batch's tokens.
  struct SortKey {
    int64_t steps = 0;
    size_t length = 0;
    int64_t position = 0;

    bool operator<(const SortKey& other) const {
      return std::tie(steps, length, position) < std::tie(other.steps, other.length, other.position);
    }
  };
  std::vector<SortKey> keys;
  for (int64_t position = 0; position < std::ssize(order); ++position) {
    SortKey& key = keys.emplace_back(
        SortKey{.length = rollout->sequences[order[position]].outputs.size(), .position = position});
    for (int64_t iteration = 0; iteration < iterations_; ++iteration) {
      key.steps +=
          (first_batch + iteration * batches + position / size) / rl_options_.gradient_accumulation_steps;
    }
  }
  std::sort(keys.begin(), keys.end());

  for (int64_t index = 0; index < batches * iterations_; ++index) {
    QueuedBatch& queued = queue_.emplace_back(QueuedBatch{rollout});
    for (const SortKey& key : std::span(keys).subspan(index % batches * size, size))
      queued.episodes.push_back(order[key.position]);
  }
}

Metrics GroupAlgorithm::update(Step& step) {
  // The step's batches, joined by rollout.
  struct Part {
    std::shared_ptr<RolloutBatch> rollout;
    std::vector<WeightedEpisode> episodes;
    Metrics metrics;
  };
  std::vector<Part> parts;
  for (int64_t taken = 0; taken < step.batches; ++taken, ++batches_done_, queue_.pop_front()) {
    const QueuedBatch& batch = queue_.front();
    if (parts.empty() || parts.back().rollout != batch.rollout) parts.push_back({batch.rollout});
    for (const WeightedEpisode& episode :
         weighted(*batch.rollout, batch.episodes, 1 / static_cast<float>(step.batches)))
      parts.back().episodes.emplace_back(episode).batch = static_cast<int32_t>(taken);
  }
  for (const Part& part : parts) {
    // A rollout lacks these if beta has been raised from 0 since it was scored.
    Tensor& reference = part.rollout->loss_inputs.reference_log_probs;
    if (!reference.defined())
      reference = part.rollout->padded(reference_log_probs(step.runner, *part.rollout));
  }

  const auto add_gradients = [&] {
    for (Part& part : parts)
      part.metrics = policy_pass(step.runner, *part.rollout, part.episodes, Mode::train);
  };
  step.runner.retry_on_oom(add_gradients, &policy());

  MetricMeans means;
  Metrics metrics{{"loss", 0}, {"num_tokens", 0}};
  if (parts.front().metrics.contains("policy_loss")) metrics["policy_loss"] = 0;
  for (Part& part : parts) {
    // A rollout's own metrics are logged once, with its first update.
    if (std::exchange(part.rollout->is_on_policy, false)) part.metrics.merge(part.rollout->metrics);
    for (auto& [name, sum] : metrics) sum += part.metrics[name];
    means.add(part.metrics);
  }
  metrics.merge(means.means());
  finish_update(metrics, Mode::train);
  metrics["grad_norm"] = step.update(trained_policy_, metrics.at("loss"));
  reference_.maybe_sync(step.number, step.runner.mesh());
  return metrics;
}

Metrics GroupAlgorithm::evaluate_loss(ModelRunner& runner, const RolloutBatch& batch) {
  std::vector<int64_t> all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  Metrics metrics = policy_pass(runner, batch, weighted(batch, all, 1), Mode::evaluate);
  finish_update(metrics, Mode::evaluate);
  return metrics;
}

std::vector<WeightedEpisode> GroupAlgorithm::weighted(const RolloutBatch& rollout,
                                                      const std::vector<int64_t>& episodes,
                                                      float share) const {
  const auto tokens_of = [&](int64_t index) {
    return static_cast<float>(rollout.sequences[index].outputs.size());
  };
  TokenCounts counts{.episodes_in_batch = static_cast<float>(episodes.size())};
  for (const int64_t index : episodes) counts.in_batch += tokens_of(index);
  counts.in_batch = std::max(counts.in_batch, 1.0F);
  float in_rollout = 0;
  for (int64_t index = 0; index < rollout.size(); ++index) in_rollout += tokens_of(index);
  counts.mean_per_batch =
      std::max(in_rollout, 1.0F) * counts.episodes_in_batch / static_cast<float>(rollout.size());

  std::vector<WeightedEpisode> result;
  for (const int64_t index : episodes) {
    counts.in_episode = std::max(tokens_of(index), 1.0F);
    result.push_back({index, share * token_weight(counts), share / counts.in_batch, /*batch=*/0, share});
  }
  return result;
}

BatchShape GroupAlgorithm::batch_shape() const {
  BatchShape shape = RlAlgorithm::batch_shape();
  shape.batches = rollout_batches(rl_options_) * iterations_;
  shape.batches_per_step = rl_options_.gradient_accumulation_steps;
  return shape;
}

void GroupAlgorithm::start() {
  RlAlgorithm::start();
  queue_.clear();
  batches_done_ = 0;
}

void GroupAlgorithm::serialize_progress(const Archive& archive) {
  RlAlgorithm::serialize_progress(archive);
  std::vector<std::vector<int64_t>> waiting;
  for (const QueuedBatch& batch : queue_) waiting.push_back(batch.episodes);
  archive.value("batches_served", batches_done_);
  archive.value("batches_waiting", waiting);
  if (archive.is_loading()) {
    const auto rollout = std::make_shared<RolloutBatch>(
        RolloutBatch{.temperature = static_cast<float>(rl_options_.generation.temperature)});
    queue_.clear();
    for (std::vector<int64_t>& episodes : waiting) queue_.push_back({rollout, std::move(episodes)});
  }
  if (!queue_.empty()) queue_.front().rollout->serialize(archive["rollout"]);
}

}  // namespace burnish
