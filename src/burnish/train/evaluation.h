#pragma once

#include "burnish/core/metrics.h"

namespace burnish {

/// Combines the metrics of an evaluation's batches into those of the whole dataset.
class EvaluationMetrics {
 public:
  /// Each metric is a mean over the batch's `rows`, unless `counts` says how many tokens it is a mean over,
  /// or its name says that it is a minimum or a maximum.
  void add(const Metrics& metrics, size_t rows, const Metrics& counts = {});

  /// Throws if there were no rows.
  Metrics totals() const;

 private:
  MetricMeans means_;
  Metrics extremes_;
  size_t rows_ = 0;
};

}  // namespace burnish
