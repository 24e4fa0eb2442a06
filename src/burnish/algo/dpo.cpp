#include "burnish/algo/dpo.h"

#include "burnish/algo/supervised.h"

namespace burnish {
namespace {

/// `ratios` and `lengths` are of the answers: their log-probability over the reference's, and their tokens.
Tensor pair_losses(const DpoOptions& options, const std::string& type, const Sides& ratios,
                   const Sides& lengths) {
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

Metrics pair_metrics(double beta, const Scores& scores, const Ragged& answers, const Tensor& reference) {
  const Tensor log_probs = answers.sum(scores.log_probs);
  const Sides rewards(beta * (log_probs - reference));
  return {{"entropy", mean_of(scores.entropy)},
          {"mean_token_accuracy",
           number(Sides(answers.sum(scores.is_top)).chosen.sum() / Sides(answers.lengths()).chosen.sum())},
          {"rewards/chosen", mean_of(rewards.chosen)},
          {"rewards/rejected", mean_of(rewards.rejected)},
          {"rewards/accuracies", mean_of(rewards.chosen > rewards.rejected)},
          {"rewards/margins", mean_of(rewards.chosen - rewards.rejected)},
          {"logps/chosen", mean_of(Sides(log_probs).chosen)},
          {"logps/rejected", mean_of(Sides(log_probs).rejected)}};
}

class Dpo final : public Supervised {
 public:
  Dpo(const DpoOptions& options, const Models& models)
      : Supervised(models, options),
        options_(options),
        // Precomputing can use the policy before it trains, and so needs no copy of it.
        reference_(models,
                   !options.precompute_ref_log_probs || models.reference != nullptr ||
                       models.state->reference.has_value(),
                   options.reference) {
    require_language_head(policy(), "The model");
  }

  MemoryNeeds memory_needs() const override { return {.models = with_reference({&policy()}, reference_)}; }

  void prepare(Runner& runner, Dataset& dataset) override {
    if (!options_.precompute_ref_log_probs) return;
    require(dataset.size().has_value(), "precompute_ref_log_probs cannot be used with a streamed dataset.");
    for_each_batch(dataset, 64, [&](const std::vector<Example>& examples) {
      reference_log_probs(runner, Rows(examples, 1).sequences);
    });
  }

  void carry_tensors(const Archive& archive) override {
    Supervised::carry_tensors(archive);
    reference_.carry(archive["reference"]);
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
    Metrics metrics = Supervised::step(step);
    reference_.follow(step.number, step.runner.mesh());
    return metrics;
  }

  Metrics evaluate(Runner& runner, Dataset& dataset) override {
    Metrics metrics = Supervised::evaluate(runner, dataset);
    if (const auto term = metrics.extract(sft_term)) metrics["loss"] += term.mapped();
    return metrics;
  }

 private:
  /// The sft loss is a mean over tokens and the others are means over pairs, so an evaluation sums it apart.
  static constexpr const char* sft_term = "sft_term";

  double weight_of(size_t loss) const { return options_.loss_weights ? (*options_.loss_weights)[loss] : 1; }

  Metrics token_counts(const Rows& rows) const override {
    const Tensor lengths = outputs_by_sequence(rows.sequences).lengths();
    const double chosen = number(Sides(lengths).chosen.sum());
    return {{"entropy", number(lengths.sum())}, {"mean_token_accuracy", chosen}, {sft_term, chosen}};
  }

  /// [sequences], on the device.
  Tensor reference_log_probs(Runner& runner, const std::vector<Sequence>& sequences) {
    const Meter::Span phase = runner.meter().phase("score");
    std::vector<float> known;
    for (const Sequence& sequence : sequences) {
      const auto found = state_->reference_log_probs.find(sequence.fingerprint());
      if (found != state_->reference_log_probs.end()) known.push_back(found->second);
    }
    if (options_.precompute_ref_log_probs && known.size() == sequences.size())
      return to_tensor(known, policy().device());

    require(
        reference_.model() != nullptr || !state_->has_trained(),
        "With precompute_ref_log_probs, a dataset can be scored after training has begun only if the trainer "
        "was given it as its eval_dataset.");
    const Scores scores = runner.score(reference_.model() ? *reference_.model() : policy(), sequences);
    Tensor sums = outputs_by_sequence(sequences, policy().device()).sum(scores.log_probs);
    if (options_.precompute_ref_log_probs) {
      known = to_vector<float>(sums);
      for (size_t index = 0; index < known.size(); ++index)
        state_->reference_log_probs[sequences[index].fingerprint()] = known[index];
    }
    return sums;
  }

  Metrics run(Runner& runner, const Rows& rows, Mode mode) override {
    rows.require_pairs();
    const Tensor reference = reference_log_probs(runner, rows.sequences);
    const Meter::Span phase = runner.meter().phase("train");
    const Ragged answers = outputs_by_sequence(rows.sequences);
    const Tensor shares = to_tensor(rows.shares(), policy().device());
    const Tensor token_shares =
        to_tensor(rows.shares(to_vector<float>(Sides(answers.lengths()).chosen)), policy().device());

    const auto loss = [&](const Scores& scores, const Part& part) {
      const Tensor log_probs = part.by_sequence.sum(scores.log_probs);
      const Sides ratios(log_probs - part.sequences.of(reference));
      const Range pairs = pairs_of(part);
      Tensor total = log_probs.new_zeros({});
      for (size_t index = 0; index < options_.loss_type.size(); ++index) {
        const std::string& type = options_.loss_type[index];
        const Tensor losses =
            type == "sft"
                ? -Sides(log_probs).chosen * pairs.of(token_shares)
                : pair_losses(options_, type, ratios, Sides(part.by_sequence.lengths())) * pairs.of(shares);
        total = total + weight_of(index) * losses.sum();
      }
      return total;
    };
    const Outcome outcome =
        runner.run(policy(), rows.sequences, {.loss = loss, .per_token = false, .unit = 2}, mode);
    const Scores scores = on_host(outcome.scores);
    Metrics metrics = pair_metrics(options_.beta, scores, answers, reference.to(at::kCPU));
    metrics["loss"] = number(outcome.loss);
    for (size_t index = 0; mode == Mode::evaluate && index < options_.loss_type.size(); ++index) {
      if (options_.loss_type[index] != "sft") continue;
      const Tensor chosen = Sides(answers.sum(scores.log_probs)).chosen;
      const double term = -weight_of(index) * number((chosen * token_shares.to(at::kCPU)).sum());
      metrics[sft_term] += term;
      metrics["loss"] -= term;
    }
    return metrics;
  }

  DpoOptions options_;
  Reference reference_;
};

}  // namespace

void DpoOptions::visit(OptionVisitor& visit) {
  TrainingOptions::visit(visit);
  reference.visit(visit);
  visit("beta", beta);
  visit("loss_type", loss_type);
  visit("loss_weights", loss_weights);
  visit("label_smoothing", label_smoothing);
  visit("precompute_ref_log_probs", precompute_ref_log_probs);
}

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
