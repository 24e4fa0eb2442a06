#include "burnish/train/evaluation.h"

namespace burnish {

void EvaluationMetrics::add(const Metrics& metrics, size_t rows, const Metrics& counts) {
  rows_ += rows;
  for (const auto& [name, value] : metrics) {
    const bool is_least = name.starts_with("min_") || name.starts_with("completions/min_");
    const bool is_greatest = name.starts_with("max_") || name.starts_with("completions/max_");
    const double count = counts.contains(name) ? counts.at(name) : static_cast<double>(rows);
    if (!is_least && !is_greatest) {
      means_.add(name, value, count);
    } else if (count > 0) {
      double& extreme = extremes_.emplace(name, value).first->second;
      extreme = is_least ? std::fmin(extreme, value) : std::fmax(extreme, value);
    }
  }
}

Metrics EvaluationMetrics::totals() const {
  require(rows_ > 0, "The evaluation data has no rows.");
  Metrics totals = means_.means();
  totals.insert(extremes_.begin(), extremes_.end());
  totals.erase("num_tokens");
  return totals;
}

}  // namespace burnish
