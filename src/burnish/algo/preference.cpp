#include "burnish/algo/preference.h"

#include <bit>

#include "burnish/core/random.h"

namespace burnish {
namespace {

size_t shorter_answer(std::span<const Sequence> pairs, size_t index) {
  return std::min(pairs[index].outputs.size(), pairs[index ^ 1].outputs.size());
}

/// Each key covers all that its sequence's sum depends on.
std::vector<uint64_t> precomputed_keys(std::span<const Sequence> sequences, std::optional<double> ld_alpha) {
  std::vector<uint64_t> keys;
  for (size_t index = 0; index < sequences.size(); ++index) {
    uint64_t& key = keys.emplace_back(sequences[index].fingerprint());
    if (ld_alpha)
      key = derive_key(derive_key(key, shorter_answer(sequences, index)), std::bit_cast<uint64_t>(*ld_alpha));
  }
  return keys;
}

}  // namespace

ReferenceAlgorithm::ReferenceAlgorithm(const Models& models, const TrainingOptions& options,
                                       const ReferenceOptions& reference, bool precomputes)
    : SupervisedAlgorithm(models, options),
      // Precomputing can use the policy before it trains, and so needs no copy of it.
      reference_(models, !precomputes || models.reference != nullptr || models.state->reference.has_value(),
                 reference),
      precomputes_(precomputes) {
  require_language_head(policy(), "The model");
}

void ReferenceAlgorithm::prepare(ModelRunner& runner, Dataset& dataset) {
  if (!precomputes_) return;
  require(dataset.size().has_value(), "precompute_ref_log_probs cannot be used with a streamed dataset.");
  for_each_batch(dataset, 64,
                 [&](const std::vector<Example>& examples) { precompute(runner, Batches(examples, 1)); });
}

void ReferenceAlgorithm::serialize_tensors(const Archive& archive) {
  SupervisedAlgorithm::serialize_tensors(archive);
  reference_.serialize(archive["reference"]);
  std::vector<int64_t> keys;
  std::vector<float> sums;
  for (const auto& [key, sum] : state_->reference_log_probs) {
    keys.push_back(static_cast<int64_t>(key));
    sums.push_back(sum);
  }
  archive["precomputed"].numbers("fingerprints", keys);
  archive["precomputed"].numbers("log_probs", sums);
  for (size_t index = 0; index < keys.size(); ++index)
    state_->reference_log_probs[keys[index]] = sums.at(index);
}

Metrics ReferenceAlgorithm::step(Step& step) {
  Metrics metrics = SupervisedAlgorithm::step(step);
  reference_.maybe_sync(step.number, step.runner.mesh());
  return metrics;
}

Tensor ReferenceAlgorithm::reference_log_probs(ModelRunner& runner, const std::vector<Sequence>& sequences,
                                               int64_t keep_together, std::optional<double> ld_alpha) {
  const Profiler::Span phase = runner.profiler().phase("score");
  const at::Device device = policy().device();
  const auto keys = precomputes_ ? precomputed_keys(sequences, ld_alpha) : std::vector<uint64_t>();
  std::vector<float> cached;
  for (const uint64_t key : keys) {
    const auto found = state_->reference_log_probs.find(key);
    if (found != state_->reference_log_probs.end()) cached.push_back(found->second);
  }
  if (cached.size() == sequences.size()) return to_tensor(cached, device);

  require(
      reference_.model() != nullptr || !state_->has_trained(),
      "With precompute_ref_log_probs, no reference is left to score new sequences once training has begun. "
      "Give the trainer a dataset as its eval_dataset, keep the options that training began with, and change "
      "no tokens in compute_loss.");
  const Model& model = reference_.model() ? *reference_.model() : policy();
  Tensor log_probs =
      runner.run(model, sequences, {.keep_together = keep_together}, Mode::evaluate).outputs.log_probs;
  if (ld_alpha) log_probs = log_probs * length_desensitized(sequences, *ld_alpha, device);
  Tensor sums = outputs_by_sequence(sequences, device).sum(log_probs);
  if (precomputes_) cached = to_vector<float>(sums);
  for (size_t index = 0; index < keys.size(); ++index)
    state_->reference_log_probs[keys[index]] = cached[index];
  return sums;
}

void check_reference_options(const ReferenceOptions& reference, bool precomputes) {
  reference.check();
  require(!precomputes || !reference.sync_ref_model,
          "precompute_ref_log_probs needs a fixed reference, so turn it or sync_ref_model off.");
}

Tensor length_desensitized(std::span<const Sequence> pairs, double alpha, at::Device device) {
  std::vector<float> weights;
  for (size_t index = 0; index < pairs.size(); ++index) {
    const size_t shared = shorter_answer(pairs, index);
    weights.insert(weights.end(), shared, 1.0F);
    weights.insert(weights.end(), pairs[index].outputs.size() - shared, static_cast<float>(alpha));
  }
  return to_tensor(weights, device);
}

Tensor smoothed_sigmoid_loss(const Tensor& margins, double smoothing) {
  return -(1 - smoothing) * at::log_sigmoid(margins) - smoothing * at::log_sigmoid(-margins);
}

Tensor box_cox(const Tensor& logs, double power) {
  constexpr double max_exponent = 80;  // float32 overflows at 88.
  return std::abs(power) < 1e-6 ? logs : ((power * logs).clamp_max(max_exponent).exp() - 1) / power;
}

Metrics preference_metrics(const Tensor& rewards, const Tensor& log_probs) {
  const Pairs sides(rewards);
  return {{"rewards/chosen", mean_of(sides.chosen)},
          {"rewards/rejected", mean_of(sides.rejected)},
          {"rewards/accuracies", mean_of(sides.chosen > sides.rejected)},
          {"rewards/margins", mean_of(sides.chosen - sides.rejected)},
          {"logps/chosen", mean_of(Pairs(log_probs).chosen)},
          {"logps/rejected", mean_of(Pairs(log_probs).rejected)}};
}

}  // namespace burnish
