#include "burnish/sparse/clicks/scores.h"

namespace burnish::sparse {

void ClickScores::add(const Tensor& logits, const Tensor& labels) {
  const std::vector<float> values = to_vector<float>(logits);
  const std::vector<float> clicked = to_vector<float>(labels);
  for (size_t i = 0; i < values.size(); ++i) {
    const double logit = values[i];
    require(std::isfinite(logit), "The model's output is not finite. Train with lower learning rates.");
    const double bin = std::clamp<double>((logit + 16) * (bins / 32.0), 0, bins - 1);
    ++tallies_[2 * static_cast<int64_t>(bin) + (clicked[i] != 0 ? 1 : 0)];
    loss_ += std::max(logit, 0.0) - logit * clicked[i] + std::log1p(std::exp(-std::abs(logit)));
  }
}

Metrics ClickScores::total(const Group& ranks) const {
  constexpr std::string_view operation = "adding up an evaluation";
  const std::vector<int64_t> tallies = ranks.reduce(tallies_, operation, Reduction::sum);
  const double loss = ranks.reduce<double>({loss_}, operation, Reduction::sum).front();
  double misses = 0;
  double hits = 0;
  double ordered_pairs = 0;
  for (int64_t bin = 0; bin < bins; ++bin) {
    const auto new_misses = static_cast<double>(tallies[2 * bin]);
    const auto new_hits = static_cast<double>(tallies[2 * bin + 1]);
    ordered_pairs += new_hits * (misses + new_misses / 2);
    misses += new_misses;
    hits += new_hits;
  }
  return {{"auc", hits * misses > 0 ? ordered_pairs / (hits * misses) : NAN},
          {"logloss", loss / (hits + misses)},
          {"examples", hits + misses}};
}

}  // namespace burnish::sparse
