#pragma once

#include "burnish/core/metrics.h"
#include "burnish/parallel/group.h"

namespace burnish::sparse {

/// The AUC and log loss of any number of examples, in fixed memory. Logits within 2^-15 of each other may
/// count as tied, and so do those beyond 16.
class ClickScores {
 public:
  /// Both are [examples] float32.
  void add(const Tensor& logits, const Tensor& labels);

  /// `auc`, `logloss` and `examples`, over all ranks. The AUC is NaN if the labels are all alike.
  Metrics total(const Group& ranks) const;

 private:
  static constexpr int64_t bins = 1 << 20;

  std::vector<int64_t> tallies_ = std::vector<int64_t>(2 * bins);  ///< [bins, labels]
  double loss_ = 0;
};

}  // namespace burnish::sparse
