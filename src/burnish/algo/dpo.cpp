#include "burnish/algo/dpo.h"

#include "burnish/algo/supervised.h"

namespace burnish {
namespace {

/// Each pair's loss. `ratios` are the answers' log-probabilities minus the reference's, and `lengths` their
/// tokens.
Tensor pair_losses(const DpoOptions& options, const std::string& type, const Pairs& ratios,
                   const Pairs& lengths) {
  if (type == "ipo") {
    const Tensor gap =
        ratios.chosen / lengths.chosen.clamp_min(1) - ratios.rejected / lengths.rejected.clamp_min(1);
    return (gap - 1 / (2 * options.beta)).square();
  }
  const Tensor margin = options.beta * (ratios.chosen - ratios.rejected);
  if (type == "hinge") return at::relu(1 - margin);
  if (type == "sigmoid") return -at::log_sigmoid(margin);
  const double noise = options.label_smoothing;
  return (noise * at::log_sigmoid(-margin) - (1 - noise) * at::log_sigmoid(margin)) / (1 - 2 * noise);
}

Metrics pair_metrics(double beta, const TokenOutputs& outputs, const Ragged& answers,
                     const Tensor& reference) {
  const Tensor log_probs = answers.sum(outputs.log_probs);
  const Pairs rewards(beta * (log_probs - reference));
  return {{"entropy", mean_of(outputs.entropy)},
          {"mean_token_accuracy", number(Pairs(answers.sum(outputs.is_argmax)).chosen.sum() /
                                         Pairs(answers.lengths()).chosen.sum())},
          {"rewards/chosen", mean_of(rewards.chosen)},
          {"rewards/rejected", mean_of(rewards.rejected)},
          {"rewards/accuracies", mean_of(rewards.chosen > rewards.rejected)},
          {"rewards/margins", mean_of(rewards.chosen - rewards.rejected)},
          {"logps/chosen", mean_of(Pairs(log_probs).chosen)},
          {"logps/rejected", mean_of(Pairs(log_probs).rejected)}};
}

class Dpo final : public SupervisedAlgorithm {
 public:
  Dpo(const DpoOptions& options, const Models& models)
      : SupervisedAlgorithm(models, options),
        options_(options),
        // Precomputing can use the policy before it trains, and so needs no copy of it.
        reference_(models,
                   !options.precompute_ref_log_probs || models.reference != nullptr ||
                       models.state->reference.has_value(),
                   options.reference) {
    require_language_head(policy(), "The model");
  }

  MemoryNeeds memory_needs() const override { return reference_.added_to(Algorithm::memory_needs()); }

  void prepare(ModelRunner& runner, Dataset& dataset) override {
    if (!options_.precompute_ref_log_probs) return;
    require(dataset.size().has_value(), "precompute_ref_log_probs cannot be used with a streamed dataset.");
    for_each_batch(dataset, 64, [&](const std::vector<Example>& examples) {
      reference_log_probs(runner, Batches(examples, 1).sequences);
    });
  }

  void serialize_tensors(const Archive& archive) override {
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

  Metrics step(Step& step) override {
    Metrics metrics = SupervisedAlgorithm::step(step);
    reference_.maybe_sync(step.number, step.runner.mesh());
    return metrics;
  }

  Metrics evaluate(ModelRunner& runner, const Task& task) override {
    Metrics metrics = SupervisedAlgorithm::evaluate(runner, task);
    if (const auto term = metrics.extract(sft_term)) metrics["loss"] += term.mapped();
    return metrics;
  }

 private:
  /// The sft loss is a mean over tokens and the others are means over pairs, so an evaluation averages it
  /// separately.
  static constexpr const char* sft_term = "sft_term";

  double weight_of(size_t loss) const { return options_.loss_weights ? (*options_.loss_weights)[loss] : 1; }

  Metrics token_counts(const Batches& rows) const override {
    const Tensor lengths = outputs_by_sequence(rows.sequences).lengths();
    const double chosen = number(Pairs(lengths).chosen.sum());
    return {{"entropy", number(lengths.sum())}, {"mean_token_accuracy", chosen}, {sft_term, chosen}};
  }

  /// [sequences], on the device.
  Tensor reference_log_probs(ModelRunner& runner, const std::vector<Sequence>& sequences) {
    const Profiler::Span phase = runner.profiler().phase("score");
    std::vector<float> cached;
    for (const Sequence& sequence : sequences) {
      const auto found = state_->reference_log_probs.find(sequence.fingerprint());
      if (found != state_->reference_log_probs.end()) cached.push_back(found->second);
    }
    if (options_.precompute_ref_log_probs && cached.size() == sequences.size())
      return to_tensor(cached, policy().device());

    require(
        reference_.model() != nullptr || !state_->has_trained(),
        "With precompute_ref_log_probs, a dataset can be scored after training has begun only if the trainer "
        "was given it as its eval_dataset.");
    // With the policy's own micro-batches, equal weights give equal bits.
    const TokenOutputs outputs = runner
                                     .run(reference_.model() ? *reference_.model() : policy(), sequences,
                                          {.keep_together = 2}, Mode::evaluate)
                                     .outputs;
    Tensor sums = outputs_by_sequence(sequences, policy().device()).sum(outputs.log_probs);
    if (options_.precompute_ref_log_probs) {
      cached = to_vector<float>(sums);
      for (size_t index = 0; index < cached.size(); ++index)
        state_->reference_log_probs[sequences[index].fingerprint()] = cached[index];
    }
    return sums;
  }

  Metrics compute_loss(ModelRunner& runner, const Batches& rows, Mode mode) override {
    rows.require_pairs();
    const Tensor reference = reference_log_probs(runner, rows.sequences);
    const Profiler::Span phase = runner.profiler().phase("train");
    const Ragged answers = outputs_by_sequence(rows.sequences);
    const Tensor row_weights = to_tensor(rows.row_weights(), policy().device());
    const Tensor token_weights =
        to_tensor(rows.row_weights(to_vector<float>(Pairs(answers.lengths()).chosen)), policy().device());

    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      const Tensor log_probs = chunk.by_sequence.sum(outputs.log_probs);
      const Pairs ratios(log_probs - chunk.sequences.of(reference));
      const Range pairs = pairs_of(chunk);
      Tensor total = log_probs.new_zeros({});
      for (size_t index = 0; index < options_.loss_type.size(); ++index) {
        const std::string& type = options_.loss_type[index];
        const Tensor losses = type == "sft"
                                  ? -Pairs(log_probs).chosen * pairs.of(token_weights)
                                  : pair_losses(options_, type, ratios, Pairs(chunk.by_sequence.lengths())) *
                                        pairs.of(row_weights);
        total = total + weight_of(index) * losses.sum();
      }
      return total;
    };
    const ModelOutput output = runner.run(
        policy(), rows.sequences,
        {.compute = loss, .per_token = false, .keep_together = 2, .batch_weight = rows.batch_weight()}, mode);
    const TokenOutputs outputs = output.outputs.to(at::kCPU);
    Metrics metrics = pair_metrics(options_.beta, outputs, answers, reference.to(at::kCPU));
    metrics.merge(output.metrics());
    for (size_t index = 0; mode == Mode::evaluate && index < options_.loss_type.size(); ++index) {
      if (options_.loss_type[index] != "sft") continue;
      const Tensor chosen = Pairs(answers.sum(outputs.log_probs)).chosen;
      const double term = -weight_of(index) * number((chosen * token_weights.to(at::kCPU)).sum());
      metrics[sft_term] += term;
      metrics["loss"] -= term;
    }
    return metrics;
  }

  DpoOptions options_;
  Reference reference_;
};

}  // namespace

void DpoOptions::check() const {
  TrainingOptions::check();
  reference.check();
  require_positive("beta", beta);
  require(!loss_type.empty(), "loss_type must name at least one loss.");
  for (const std::string& type : loss_type)
    require_one_of("loss_type", type, {"sigmoid", "ipo", "hinge", "robust", "sft"});
  require(!loss_weights || loss_weights->size() == loss_type.size(),
          "loss_weights must have one weight for each of the {} losses in loss_type.", loss_type.size());
  require(label_smoothing >= 0 && label_smoothing < 0.5,
          "label_smoothing must be at least 0 and below 0.5, but is {}.", label_smoothing);
  require(!precompute_ref_log_probs || !reference.sync_ref_model,
          "precompute_ref_log_probs needs a fixed reference, so turn it or sync_ref_model off.");
}

std::unique_ptr<Algorithm> make_algorithm(const DpoOptions& options, const Models& models) {
  return std::make_unique<Dpo>(options, models);
}

}  // namespace burnish
