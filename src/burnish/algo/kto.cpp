#include "burnish/algo/kto.h"

#include "burnish/algo/preference.h"

namespace burnish {
namespace {

class Kto final : public ReferenceAlgorithm {
 public:
  Kto(const KtoOptions& options, const Models& models)
      : ReferenceAlgorithm(models, options, options.reference, options.precompute_ref_log_probs),
        options_(options) {}

  /// The rows may lack either label, and then have no margin.
  Metrics with_derived_metrics(Metrics metrics) const override {
    if (metrics.contains("rewards/chosen") && metrics.contains("rewards/rejected"))
      metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"];
    return metrics;
  }

 private:
  enum class Completion { own, mismatched };

  static std::vector<Sequence> sequences_of(const Batches& rows, Completion completion) {
    require(rows.sequences.size() == 2 * rows.margins.size(),
            "Each row must have a sequence with its own completion and one with another row's.");
    std::vector<Sequence> sequences;
    for (size_t index = completion == Completion::own ? 0 : 1; index < rows.sequences.size(); index += 2)
      sequences.push_back(rows.sequences[index]);
    return sequences;
  }

  bool estimates_kl() const { return options_.loss_type == "kto"; }

  Metrics token_counts(const Batches& rows) const override {
    const double desirable = number(to_tensor(rows.margins).sum());
    const double undesirable = static_cast<double>(rows.margins.size()) - desirable;
    return {{"entropy", number(outputs_by_sequence(sequences_of(rows, Completion::own)).lengths().sum())},
            {"rewards/chosen", desirable},
            {"logps/chosen", desirable},
            {"rewards/rejected", undesirable},
            {"logps/rejected", undesirable}};
  }

  void precompute(ModelRunner& runner, const Batches& rows) override {
    reference_log_probs(runner, sequences_of(rows, Completion::own), 1);
    if (estimates_kl()) reference_log_probs(runner, sequences_of(rows, Completion::mismatched), 1);
  }

  /// [rows]: for each row, its batch's estimate of the KL divergence from the reference.
  Tensor estimate_kl(ModelRunner& runner, const Batches& rows) {
    const at::Device device = policy().device();
    if (!estimates_kl()) return at::zeros({std::ssize(rows.margins)}, at::device(device).dtype(at::kFloat));
    const std::vector<Sequence> sequences = sequences_of(rows, Completion::mismatched);
    const Tensor reference = reference_log_probs(runner, sequences, 1);
    const Profiler::Span phase = runner.profiler().phase("score");
    const Tensor sums =
        outputs_by_sequence(sequences, device).sum(runner.score(policy(), sequences).log_probs);
    return rows.batch_means(sums - reference).clamp_min(0);
  }

  Metrics compute_loss(ModelRunner& runner, const Batches& rows, Mode mode) override {
    const std::vector<Sequence> sequences = sequences_of(rows, Completion::own);
    const Tensor reference = reference_log_probs(runner, sequences, 1);
    const Tensor kl = estimate_kl(runner, rows);
    const Profiler::Span phase = runner.profiler().phase("train");
    const Tensor labels = to_tensor(rows.margins, kl.device());
    const Tensor row_weights = to_tensor(rows.row_weights(), kl.device());
    const Tensor weights =
        row_weights * (labels * options_.desirable_weight + (1 - labels) * options_.undesirable_weight);
    const Tensor slopes = options_.beta * (1 - 2 * labels);
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& chunk) {
      const Range own = chunk.sequences;
      const Tensor ratios = chunk.by_sequence.sum(outputs.log_probs) - own.of(reference);
      return (own.of(weights) * at::sigmoid(own.of(slopes) * (ratios - own.of(kl)))).sum();
    };
    const ModelOutput output =
        runner.run(policy(), sequences,
                   {.compute = loss, .per_token = false, .batch_weight = rows.batch_weight()}, mode);

    Metrics metrics = output.metrics();
    metrics["kl"] = number((kl * row_weights).sum());
    metrics["entropy"] = mean_of(output.outputs.entropy);
    if (mode == Mode::train) metrics["num_tokens"] = count_tokens(sequences);
    const Tensor sums = outputs_by_sequence(sequences).sum(output.outputs.log_probs.to(at::kCPU));
    const Tensor rewards = options_.beta * (sums - reference.to(at::kCPU));
    for (const std::string side : {"chosen", "rejected"}) {
      const Tensor has_label = to_tensor(rows.margins) == (side == "chosen" ? 1 : 0);
      if (!has_label.any().item<bool>()) continue;
      metrics["rewards/" + side] = mean_of(rewards.masked_select(has_label));
      metrics["logps/" + side] = mean_of(sums.masked_select(has_label));
    }
    return with_derived_metrics(metrics);
  }

  KtoOptions options_;
};

}  // namespace

void KtoOptions::check() const {
  TrainingOptions::check();
  check_reference_options(reference, precompute_ref_log_probs);
  require_positive("beta", beta);
  require_at_least("desirable_weight", desirable_weight, 0);
  require_at_least("undesirable_weight", undesirable_weight, 0);
  require_one_of("loss_type", loss_type, {"kto", "apo_zero_unpaired"});
  if (loss_type != "kto") return;
  require(per_device_train_batch_size > 1,
          "The kto loss pairs each prompt with another row's completion from its batch, so "
          "per_device_train_batch_size must be at least 2. A larger one takes no more memory.");
  require(train_sampling_strategy == "sequential",
          "The kto loss pairs the rows of each batch before training, so train_sampling_strategy must be "
          "sequential, but is {}. The rows are shuffled once, by seed.",
          train_sampling_strategy);
}

std::unique_ptr<Algorithm> make_algorithm(const KtoOptions& options, const Models& models) {
  return std::make_unique<Kto>(options, models);
}

}  // namespace burnish
