#pragma once

#include "burnish/core/metrics.h"
#include "burnish/parallel/group.h"

namespace burnish::sparse {

/// Accumulates the AUC and log loss in fixed memory, with a histogram of the logits. Logits within 2^-15 of
/// each other may count as tied, and so do all logits above 16 or below -16.
class ClickMetrics {
 public:
  /// Both are [examples] float32.
  void add(const Tensor& logits, const Tensor& labels);

  /// Returns `auc`, `logloss` and `examples` over all ranks. The AUC is NaN if all labels are equal.
  Metrics total(const Group& ranks) const;

 private:
  static constexpr int64_t bins = 1 << 20;

  std::vector<int64_t> histogram_ = std::vector<int64_t>(2 * bins);  ///< [bins, labels]
  double loss_ = 0;
};

}  // namespace burnish::sparse
