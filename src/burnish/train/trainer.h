#pragma once

#include <memory>

#include "burnish/train/algorithm.h"

namespace burnish {

/// An algorithm with its memory plan. The models must outlive it.
class Trainer {
 public:
  explicit Trainer(std::unique_ptr<Algorithm> algorithm);

  const MemoryPlan& memory_plan() const { return plan_; }

  /// Shows the algorithm a dataset that will be evaluated once training has changed the model.
  void prepare(Dataset& dataset);

  /// Each call is a new run, from the weights as they are.
  Metrics train(Dataset& dataset, const Observer& observer = {});

  /// The means over the rows. An observer may call it.
  Metrics evaluate(Dataset& dataset);

 private:
  class Setting;

  std::unique_ptr<Algorithm> algorithm_;
  MemoryPlan plan_;
};

}  // namespace burnish
