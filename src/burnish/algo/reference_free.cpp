#include "burnish/algo/reference_free.h"

#include <numeric>

#include "burnish/algo/preference.h"

namespace burnish {
namespace {

class ReferenceFree : public SupervisedAlgorithm {
 protected:
  struct Objective {
    double nll_weight = 1;
    bool nll_covers_prompt = false;
    bool averages_tokens = false;  ///< Whether an answer's log-probability is divided by its length.
  };

  ReferenceFree(const Models& models, const TrainingOptions& options, Objective objective)
      : SupervisedAlgorithm(models, options), objective_(objective) {
    require_language_head(policy(), "The model");
  }

  // `log_probs` are the answers', [2 * pairs].
  virtual Tensor losses(const Tensor& log_probs) const = 0;
  virtual Metrics pair_metrics(const Tensor& log_probs) const = 0;

 private:
  /// The rows' sequences, with an output for every token in either term of the loss.
  struct Scored {
    std::vector<Sequence> sequences;
    std::vector<float> in_answer;  ///< [outputs]: 0 in a prompt, and otherwise 1.
  };

  Scored scored(const Batches& rows) const {
    rows.require_pairs();
    Scored all{rows.sequences};
    for (size_t index = 0; index < all.sequences.size(); ++index) {
      std::vector<int32_t>& outputs = all.sequences[index].outputs;
      const bool adds_prompt = objective_.nll_covers_prompt && index % 2 == 0 && !outputs.empty();
      std::vector<int32_t> prompt(adds_prompt ? outputs.front() : 0);
      std::iota(prompt.begin(), prompt.end(), 0);
      all.in_answer.insert(all.in_answer.end(), prompt.size(), 0.0F);
      all.in_answer.insert(all.in_answer.end(), outputs.size(), 1.0F);
      outputs.insert(outputs.begin(), prompt.begin(), prompt.end());
    }
    return all;
  }

  Tensor answer_log_probs(const Ragged& sequences, const Tensor& log_probs, const Tensor& in_answer) const {
    const Tensor sums = sequences.sum(log_probs * in_answer);
    return objective_.averages_tokens ? sums / sequences.sum(in_answer).clamp_min(1) : sums;
  }

  Metrics token_counts(const Batches& rows) const final {
    const double chosen = number(Pairs(outputs_by_sequence(scored(rows).sequences).lengths()).chosen.sum());
    return {{"nll_loss", chosen}, {token_term, chosen}};
  }

  Metrics compute_loss(ModelRunner& runner, const Batches& rows, Mode mode) final {
    const Profiler::Span phase = runner.profiler().phase("train");
    const at::Device device = policy().device();
    const Scored all = scored(rows);
    const Ragged by_sequence = outputs_by_sequence(all.sequences);
    const std::vector<float> token_weights =
        rows.row_weights(to_vector<float>(Pairs(by_sequence.lengths()).chosen));
    const Tensor nll_weights = objective_.nll_weight * to_tensor(token_weights, device);
    const Tensor pair_weights = to_tensor(rows.row_weights(), device);
    const Tensor in_answer = to_tensor(all.in_answer, device);
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      const Tensor answers =
          answer_log_probs(chunk.by_sequence, outputs.log_probs, chunk.outputs.of(in_answer));
      const Tensor chosen = Pairs(chunk.by_sequence.sum(outputs.log_probs)).chosen;
      const Range pairs = pairs_of(chunk);
      return (pairs.of(pair_weights) * losses(answers) - pairs.of(nll_weights) * chosen).sum();
    };
    const ModelOutput output = runner.run(
        policy(), all.sequences,
        {.compute = loss, .per_token = false, .keep_together = 2, .batch_weight = rows.batch_weight()}, mode);

    const Tensor log_probs = output.outputs.log_probs.to(at::kCPU);
    Metrics metrics = pair_metrics(answer_log_probs(by_sequence, log_probs, to_tensor(all.in_answer)));
    metrics.merge(output.metrics());
    const double nll = -number((Pairs(by_sequence.sum(log_probs)).chosen * to_tensor(token_weights)).sum());
    metrics["nll_loss"] = objective_.nll_weight == 0 ? 0 : nll;
    if (mode == Mode::evaluate) metrics[token_term] = objective_.nll_weight * nll;
    return metrics;
  }

  Objective objective_;
};

class Orpo final : public ReferenceFree {
 public:
  Orpo(const OrpoOptions& options, const Models& models)
      : ReferenceFree(models, options, {.nll_covers_prompt = true, .averages_tokens = true}),
        beta_(options.beta) {}

 private:
  static Tensor log_odds_ratios(const Tensor& log_probs) {
    // An answer whose probability rounds to 1 would have infinite odds.
    const Pairs log_odds(log_probs - (-log_probs.clamp_max(-1e-7).expm1()).log());
    return log_odds.chosen - log_odds.rejected;
  }

  Tensor losses(const Tensor& log_probs) const override {
    return -beta_ * at::log_sigmoid(log_odds_ratios(log_probs));
  }

  Metrics pair_metrics(const Tensor& log_probs) const override {
    Metrics metrics = preference_metrics(beta_ * log_probs, log_probs);
    const Tensor ratios = log_odds_ratios(log_probs);
    metrics["log_odds_chosen"] = mean_of(ratios);
    metrics["log_odds_ratio"] = mean_of(at::log_sigmoid(ratios));
    return metrics;
  }

  double beta_;
};

class Cpo final : public ReferenceFree {
 public:
  Cpo(const CpoOptions& options, const Models& models)
      : ReferenceFree(models, options,
                      {.nll_weight = options.cpo_alpha,
                       .averages_tokens = options.loss_type == "ipo" || options.loss_type == "simpo"}),
        options_(options) {}

 private:
  Tensor rewards(const Tensor& log_probs) const {
    return options_.beta * box_cox(log_probs, -options_.alpha);
  }

  Tensor losses(const Tensor& log_probs) const override {
    const Pairs sides(rewards(log_probs));
    const Tensor margin = sides.chosen - sides.rejected;
    if (options_.loss_type == "hinge") return at::relu(1 - margin);
    if (options_.loss_type == "ipo") return ((margin - 0.5) / options_.beta).square();
    const double target = options_.loss_type == "simpo" ? options_.simpo_gamma : 0;
    return smoothed_sigmoid_loss(margin - target, options_.label_smoothing);
  }

  Metrics pair_metrics(const Tensor& log_probs) const override {
    return preference_metrics(rewards(log_probs), log_probs);
  }

  CpoOptions options_;
};

}  // namespace

void OrpoOptions::check() const {
  TrainingOptions::check();
  require_at_least("beta", beta, 0);
}

void CpoOptions::check() const {
  TrainingOptions::check();
  require_positive("beta", beta);
  require_at_least("cpo_alpha", cpo_alpha, 0);
  require_between("label_smoothing", label_smoothing, 0, 0.5);
  require_one_of("loss_type", loss_type, {"sigmoid", "hinge", "ipo", "simpo"});
}

std::unique_ptr<Algorithm> make_algorithm(const OrpoOptions& options, const Models& models) {
  return std::make_unique<Orpo>(options, models);
}

std::unique_ptr<Algorithm> make_algorithm(const CpoOptions& options, const Models& models) {
  return std::make_unique<Cpo>(options, models);
}

}  // namespace burnish
