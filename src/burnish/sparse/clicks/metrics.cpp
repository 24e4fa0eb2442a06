#include "burnish/sparse/clicks/metrics.h"

namespace burnish::sparse {

void ClickMetrics::add(const Tensor& logits, const Tensor& labels) {
  const std::vector<float> values = to_vector<float>(logits);
  const std::vector<float> clicked = to_vector<float>(labels);
  for (size_t i = 0; i < values.size(); ++i) {
    const double logit = values[i];
    require(std::isfinite(logit), "The model's output is not finite. Train with lower learning rates.");
    const double bin = std::clamp<double>((logit + 16) * (bins / 32.0), 0, bins - 1);
    ++histogram_[2 * static_cast<int64_t>(bin) + (clicked[i] != 0 ? 1 : 0)];
    loss_ += std::max(logit, 0.0) - logit * clicked[i] + std::log1p(std::exp(-std::abs(logit)));
  }
}

Metrics ClickMetrics::total(const Group& ranks) const {
  constexpr std::string_view operation = "adding up an evaluation";
  const std::vector<int64_t> histogram = ranks.reduce(histogram_, operation, Reduction::sum);
  const double loss = ranks.reduce<double>({loss_}, operation, Reduction::sum).front();
  double negatives = 0;
  double positives = 0;
  double ordered_pairs = 0;
  for (int64_t bin = 0; bin < bins; ++bin) {
    const auto bin_negatives = static_cast<double>(histogram[2 * bin]);
    const auto bin_positives = static_cast<double>(histogram[2 * bin + 1]);
    ordered_pairs += bin_positives * (negatives + bin_negatives / 2);
    negatives += bin_negatives;
    positives += bin_positives;
  }
  return {{"auc", positives * negatives > 0 ? ordered_pairs / (positives * negatives) : NAN},
          {"logloss", loss / (positives + negatives)},
          {"examples", positives + negatives}};
}

}  // namespace burnish::sparse
