#include "burnish/algo/dpo.h"

#include <numbers>

#include "burnish/algo/preference.h"

namespace burnish {
namespace {

/// Only these losses allow another f-divergence. Its rewards are known up to a constant for each prompt,
/// which cancels in the difference between a pair's.
const std::vector<std::string_view> losses_of_differences{
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo", "sft"};

bool has_dpo_loss(const DpoOptions& options, std::string_view type) {
  return std::ranges::find(options.loss_type, type) != options.loss_type.end();
}

bool has_aot_loss(const DpoOptions& options) {
  return has_dpo_loss(options, "aot") || has_dpo_loss(options, "aot_unpaired");
}

/// The derivative of the divergence's f, at each ratio of the policy's probability to the reference's.
Tensor f_divergence_scores(const DpoOptions& options, const Tensor& log_ratios) {
  const std::string& type = options.f_divergence_type;
  if (type == "reverse_kl") return log_ratios;
  if (type == "js_divergence") return std::numbers::ln2 + at::log_sigmoid(log_ratios);
  return box_cox(log_ratios, type == "forward_kl" ? -1 : options.f_alpha_divergence_coef - 1);
}

/// A loss of each pair's `gap`, which is the chosen answer's score minus the rejected one's.
Tensor difference_losses(const DpoOptions& options, const std::string& type, const Tensor& gap) {
  if (type == "ipo") return (gap - 1 / (2 * options.beta)).square();
  const Tensor margin = options.beta * gap;
  if (type == "hinge") return at::relu(1 - margin);
  const Tensor log_right = at::log_sigmoid(margin);
  if (type == "sigmoid" || type == "sigmoid_norm") return -log_right;
  if (type == "discopop") {
    // The exponential loss's weight goes into its exponent, where a large wrong margin cannot overflow.
    const Tensor gate = margin / options.discopop_tau;
    return -log_right * at::sigmoid(-gate) + (at::log_sigmoid(gate) - margin).exp();
  }
  const Tensor log_wrong = at::log_sigmoid(-margin);
  const double noise = options.label_smoothing;
  if (type == "robust") return (noise * log_wrong - (1 - noise) * log_right) / (1 - 2 * noise);
  if (type == "exo_pair")
    return log_right.exp() * (log_right - std::log1p(-noise)) +
           log_wrong.exp() * (log_wrong - std::log(noise));
  const double odds = noise / (1 - noise);  // udpo
  return (1 + std::sqrt(odds)) / (std::sqrt(odds) - 1) * at::logaddexp(log_right, log_wrong + std::log(odds));
}

/// Each pair's loss. `log_ratios` [2 * pairs] are the answers' log-probabilities minus the reference's, and
/// `lengths` their tokens.
Tensor pair_losses(const DpoOptions& options, const std::string& type, const Tensor& log_ratios,
                   const Tensor& lengths) {
  if (std::ranges::count(losses_of_differences, type) > 0) {
    const Tensor scores = f_divergence_scores(options, log_ratios);
    const Pairs sides(type == "ipo" || type == "sigmoid_norm" ? scores / lengths.clamp_min(1) : scores);
    return difference_losses(options, type, sides.chosen - sides.rejected);
  }
  if (type == "sppo_hard") {
    const Pairs sides(log_ratios);
    return (sides.chosen - 0.5 / options.beta).square() + (sides.rejected + 0.5 / options.beta).square();
  }
  const auto [chosen, rejected] = Pairs(options.beta * log_ratios);
  if (type == "apo_zero") return at::sigmoid(-chosen) + at::sigmoid(rejected);
  if (type == "apo_down") return at::sigmoid(chosen) + at::sigmoid(rejected - chosen);
  if (type == "bco_pair") return -at::log_sigmoid(chosen) - at::log_sigmoid(-rejected);
  return -at::log_sigmoid(chosen) - (at::log_sigmoid(-chosen) + at::log_sigmoid(-rejected)) / 2;  // nca_pair
}

/// The AOT losses sort two lists of a batch's values, and compare those of equal rank. A forward pass finds
/// each value's counterpart beforehand, so that a batch need not fit in one micro-batch.
class AotLosses {
 public:
  /// `log_probs` and `reference` are [2 * pairs].
  AotLosses(const DpoOptions& options, const Tensor& log_probs, const Tensor& reference, int64_t batch_rows)
      : beta_(options.beta), smoothing_(options.label_smoothing) {
    const auto counterparts = [&](const Tensor& values, const Tensor& others) {
      std::vector<Tensor> batches = others.to(at::kCPU).split(batch_rows);
      const std::vector<Tensor> keys = values.to(at::kCPU).split(batch_rows);
      for (size_t index = 0; index < batches.size(); ++index)
        batches[index] = std::get<0>(batches[index].sort()).index_select(0, keys[index].argsort().argsort());
      return at::cat(batches).to(values.device());
    };
    const Tensor reference_gaps = Pairs(reference).chosen - Pairs(reference).rejected;
    shifts_ =
        reference_gaps - counterparts(Pairs(log_probs).chosen - Pairs(log_probs).rejected, reference_gaps);
    const Pairs ratios(log_probs - reference);
    for_chosen_ = counterparts(ratios.chosen, ratios.rejected);
    for_rejected_ = counterparts(ratios.rejected, ratios.chosen);
  }

  Tensor of(const std::string& type, const Pairs& ratios, Range pairs) const {
    const auto loss = [&](const Tensor& gap) { return smoothed_sigmoid_loss(beta_ * gap, smoothing_); };
    if (type == "aot") return loss(ratios.chosen - ratios.rejected + pairs.of(shifts_));
    // A comparison's value counts once, with its chosen answer. The rejected one adds only its gradient.
    const Tensor of_rejected = loss(pairs.of(for_rejected_) - ratios.rejected);
    return loss(ratios.chosen - pairs.of(for_chosen_)) + (of_rejected - of_rejected.detach());
  }

 private:
  double beta_;
  double smoothing_;
  Tensor shifts_;  ///< [pairs]: the pair's own gap under the reference, minus the gap of equal rank.
  Tensor for_chosen_;
  Tensor for_rejected_;
};

class Dpo final : public ReferenceAlgorithm {
 public:
  Dpo(const DpoOptions& options, const Models& models)
      : ReferenceAlgorithm(models, options, options.reference, options.precompute_ref_log_probs),
        options_(options) {}

 private:
  /// What the loss of some rows needs besides the policy's outputs, on the device.
  struct Constants {
    Tensor reference;     ///< [2 * pairs]
    Tensor ld_weights;    ///< [outputs], or absent without ld_alpha.
    Tensor pair_weights;  ///< [pairs]
    Tensor sft_weights;   ///< [pairs]: of each of the chosen answer's tokens.
    std::optional<AotLosses> aot;
  };

  static Tensor weighted(const Tensor& log_probs, const Tensor& weights) {
    return weights.defined() ? log_probs * weights.to(log_probs.device()) : log_probs;
  }

  double weight_of(size_t loss) const { return options_.loss_weights ? (*options_.loss_weights)[loss] : 1; }

  double sft_weight() const {
    double weight = 0;
    for (size_t index = 0; index < options_.loss_type.size(); ++index)
      weight += options_.loss_type[index] == "sft" ? weight_of(index) : 0;
    return weight;
  }

  Metrics token_counts(const Batches& rows) const override {
    const Tensor lengths = outputs_by_sequence(rows.sequences).lengths();
    const double chosen = number(Pairs(lengths).chosen.sum());
    return {{"entropy", number(lengths.sum())}, {"mean_token_accuracy", chosen}, {token_term, chosen}};
  }

  void precompute(ModelRunner& runner, const Batches& rows) override {
    rows.require_pairs();
    reference_log_probs(runner, rows.sequences, 2, options_.ld_alpha);
  }

  Tensor score(ModelRunner& runner, const Batches& rows, float temperature = 1) const {
    const Profiler::Span phase = runner.profiler().phase("score");
    return runner
        .run(policy(), rows.sequences, {.keep_together = 2, .temperature = temperature}, Mode::evaluate)
        .outputs.log_probs;
  }

  /// WPO weights an answer by the geometric mean of p / Σp² over its tokens. At temperature 1/2 a token's
  /// probability is p² / Σp², so the head's log-probabilities at two temperatures give it.
  void apply_wpo(ModelRunner& runner, const Batches& rows, Constants& constants) const {
    const Tensor plain = score(runner, rows);
    const Pairs logs(
        outputs_by_sequence(rows.sequences, plain.device()).mean(score(runner, rows, 0.5) - plain));
    const Tensor weights = (logs.chosen + logs.rejected).exp();
    constants.pair_weights = constants.pair_weights * weights;
    constants.sft_weights = constants.sft_weights * rows.batch_means(weights);
  }

  Constants constants_of(ModelRunner& runner, const Batches& rows, const Ragged& answers) {
    const at::Device device = policy().device();
    Constants constants{.reference = reference_log_probs(runner, rows.sequences, 2, options_.ld_alpha),
                        .pair_weights = to_tensor(rows.row_weights(), device),
                        .sft_weights = to_tensor(
                            rows.row_weights(to_vector<float>(Pairs(answers.lengths()).chosen)), device)};
    if (options_.ld_alpha)
      constants.ld_weights = length_desensitized(rows.sequences, *options_.ld_alpha, device);
    if (options_.use_weighting) apply_wpo(runner, rows, constants);
    if (has_aot_loss(options_)) {
      const Tensor log_probs = weighted(score(runner, rows), constants.ld_weights);
      constants.aot.emplace(options_, outputs_by_sequence(rows.sequences, device).sum(log_probs),
                            constants.reference, rows.batch_rows);
    }
    return constants;
  }

  Tensor chunk_loss(const Constants& constants, const Tensor& log_probs, const LossChunk& chunk) const {
    const Ragged& answers = chunk.by_sequence;
    const Tensor sums = answers.sum(weighted(log_probs, chunk.outputs.of(constants.ld_weights)));
    const Tensor ratios = sums - chunk.sequences.of(constants.reference);
    const Range pairs = pairs_of(chunk);
    const auto weighted_losses = [&](const std::string& type) {
      if (type == "sft") return -Pairs(answers.sum(log_probs)).chosen * pairs.of(constants.sft_weights);
      const Tensor weights = pairs.of(constants.pair_weights);
      if (constants.aot && type.starts_with("aot"))
        return constants.aot->of(type, Pairs(ratios), pairs) * weights;
      return pair_losses(options_, type, ratios, answers.lengths()) * weights;
    };
    Tensor total = sums.new_zeros({});
    for (size_t index = 0; index < options_.loss_type.size(); ++index)
      total = total + weight_of(index) * weighted_losses(options_.loss_type[index]).sum();
    return total;
  }

  Metrics compute_loss(ModelRunner& runner, const Batches& rows, Mode mode) override {
    rows.require_pairs();
    const Ragged answers = outputs_by_sequence(rows.sequences);
    const Constants constants = constants_of(runner, rows, answers);
    const Profiler::Span phase = runner.profiler().phase("train");
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      return chunk_loss(constants, outputs.log_probs, chunk);
    };
    const ModelOutput output = runner.run(
        policy(), rows.sequences,
        {.compute = loss, .per_token = false, .keep_together = 2, .batch_weight = rows.batch_weight()}, mode);

    const TokenOutputs outputs = output.outputs.to(at::kCPU);
    const Tensor sums = answers.sum(weighted(outputs.log_probs, constants.ld_weights));
    Metrics metrics = preference_metrics(options_.beta * (sums - constants.reference.to(at::kCPU)), sums);
    metrics.merge(output.metrics());
    metrics["entropy"] = mean_of(outputs.entropy);
    metrics["mean_token_accuracy"] =
        number(Pairs(answers.sum(outputs.is_argmax)).chosen.sum() / Pairs(answers.lengths()).chosen.sum());
    if (mode == Mode::evaluate) {
      const Tensor chosen = Pairs(answers.sum(outputs.log_probs)).chosen;
      metrics[token_term] = -sft_weight() * number((chosen * constants.sft_weights.to(at::kCPU)).sum());
    }
    return metrics;
  }

  DpoOptions options_;
};

}  // namespace

void DpoOptions::check() const {
  TrainingOptions::check();
  check_reference_options(reference, precompute_ref_log_probs);
  require_positive("beta", beta);
  require_positive("discopop_tau", discopop_tau);
  if (ld_alpha) require_between("ld_alpha", *ld_alpha, 0, 1);
  require_one_of("f_divergence_type", f_divergence_type,
                 {"reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"});
  require(!loss_type.empty(), "loss_type must name at least one loss.");
  std::vector<std::string_view> losses = losses_of_differences;
  losses.insert(losses.end(),
                {"nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down"});
  for (const std::string& type : loss_type) {
    require_one_of("loss_type", type, losses);
    require(f_divergence_type == "reverse_kl" || std::ranges::count(losses_of_differences, type) > 0,
            "The {} loss needs f_divergence_type reverse_kl, but it is {}. That works with: {}.", type,
            f_divergence_type, fmt::join(losses_of_differences, ", "));
  }
  require(!loss_weights || loss_weights->size() == loss_type.size(),
          "loss_weights must have one weight for each of the {} losses in loss_type.", loss_type.size());
  require(label_smoothing >= 0 && label_smoothing < 0.5,
          "label_smoothing must be at least 0 and below 0.5, but is {}.", label_smoothing);
  require(label_smoothing > 0 || !has_dpo_loss(*this, "exo_pair"),
          "The exo_pair loss is infinite when label_smoothing is 0. Set it to a small value, such as 0.001.");
  require(!use_weighting || !has_aot_loss(*this),
          "use_weighting weights each pair, but the aot losses compare answers of different pairs. Turn it "
          "off, or "
          "choose another loss_type.");
}

std::unique_ptr<Algorithm> make_algorithm(const DpoOptions& options, const Models& models) {
  return std::make_unique<Dpo>(options, models);
}

}  // namespace burnish
