#include "burnish/algo/sft.h"

#include "burnish/algo/supervised.h"

namespace burnish {
namespace {

class Sft final : public SupervisedAlgorithm {
 public:
  Sft(const SftOptions& options, const Models& models)
      : SupervisedAlgorithm(models, options), is_dft_(options.loss_type == "dft") {
    require_language_head(policy(), "The model");
  }

 private:
  static int64_t trained_tokens(const Batches& rows) {
    int64_t tokens = 0;
    for (const Sequence& sequence : rows.sequences) tokens += std::ssize(sequence.outputs);
    return tokens;
  }

  Metrics token_counts(const Batches& rows) const override {
    const auto tokens = static_cast<double>(trained_tokens(rows));
    return {{"loss", tokens}, {"entropy", tokens}, {"mean_token_accuracy", tokens}};
  }

  Metrics compute_loss(ModelRunner& runner, const Batches& rows, Mode mode) override {
    const Profiler::Span phase = runner.profiler().phase("train");
    const int64_t tokens = trained_tokens(rows);
    const auto loss = [&](const TokenOutputs& outputs, const LossChunk& /*chunk*/) {
      const Tensor& log_probs = outputs.log_probs;
      return -(is_dft_ ? log_probs.detach().exp() * log_probs : log_probs).sum() /
             std::max<int64_t>(tokens, 1);
    };
    const float token_weight = 1 / static_cast<float>(std::max<int64_t>(tokens, 1));
    const ModelOutput output = runner.run(
        policy(), rows.sequences,
        {.compute = loss, .batch_weight = rows.batch_weight(), .own_loss_weight = is_dft_ ? 0 : token_weight},
        mode);
    Metrics metrics = output.metrics();
    metrics["entropy"] = mean_of(output.outputs.entropy);
    metrics["mean_token_accuracy"] = mean_of(output.outputs.is_argmax);
    return metrics;
  }

  bool is_dft_;
};

}  // namespace

void SftOptions::check() const {
  TrainingOptions::check();
  require_one_of("loss_type", loss_type, {"nll", "chunked_nll", "dft"});
}

std::unique_ptr<Algorithm> make_algorithm(const SftOptions& options, const Models& models) {
  return std::make_unique<Sft>(options, models);
}

}  // namespace burnish
