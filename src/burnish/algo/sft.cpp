#include "burnish/algo/sft.h"

#include "burnish/algo/supervised.h"

namespace burnish {
namespace {

class Sft final : public Supervised {
 public:
  Sft(const SftOptions& options, const Models& models)
      : Supervised(models, options), is_dft_(options.loss_type == "dft") {
    require_language_head(policy(), "The model");
  }

 private:
  static int64_t trained_tokens(const Rows& rows) {
    int64_t tokens = 0;
    for (const Sequence& sequence : rows.sequences) tokens += std::ssize(sequence.outputs);
    return tokens;
  }

  Metrics token_counts(const Rows& rows) const override {
    const auto tokens = static_cast<double>(trained_tokens(rows));
    return {{"loss", tokens}, {"entropy", tokens}, {"mean_token_accuracy", tokens}};
  }

  Metrics run(Runner& runner, const Rows& rows, Mode mode) override {
    const Meter::Span phase = runner.meter().phase("train");
    const int64_t tokens = trained_tokens(rows);
    const auto loss = [&](const Scores& scores, const Part& /*part*/) {
      const Tensor& log_probs = scores.log_probs;
      return -(is_dft_ ? log_probs.detach().exp() * log_probs : log_probs).sum() /
             std::max<int64_t>(tokens, 1);
    };
    const Outcome outcome = runner.run(policy(), rows.sequences, {.loss = loss}, mode);
    return {{"loss", number(outcome.loss)},
            {"entropy", mean_of(outcome.scores.entropy)},
            {"mean_token_accuracy", mean_of(outcome.scores.is_top)}};
  }

  bool is_dft_;
};

}  // namespace

void SftOptions::visit(OptionVisitor& visit) {
  TrainingOptions::visit(visit);
  visit("loss_type", loss_type);
}

void SftOptions::check() const {
  TrainingOptions::check();
  require_one_of("loss_type", loss_type, {"nll", "chunked_nll", "dft"});
}

std::unique_ptr<Algorithm> make_algorithm(const SftOptions& options, const Models& models) {
  return std::make_unique<Sft>(options, models);
}

}  // namespace burnish
