#pragma once

#include <functional>
#include <memory>
#include <string>

#include "burnish/train/plateau.h"

namespace burnish {

struct ScheduleOptions {
  double learning_rate = 2e-5;
  std::string lr_scheduler_type = "linear";
  Json lr_scheduler_kwargs;
  double warmup_steps = 0;  ///< Below 1, a share of all steps.

  void visit(OptionVisitor& visit);
  void check() const;
};

/// One of transformers' learning-rate schedules.
struct Schedule {
  /// What the learning rate is multiplied by, after `step` steps.
  std::function<double(int64_t step)> factor;

  std::shared_ptr<Plateau> plateau;  ///< In the schedule that watches a metric.
};

Schedule make_schedule(const ScheduleOptions& options, int64_t total_steps);

}  // namespace burnish
