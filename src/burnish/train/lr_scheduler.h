#pragma once

#include <functional>
#include <memory>
#include <string>

#include "burnish/core/archive.h"
#include "burnish/train/options.h"

namespace burnish {

/// PyTorch's ReduceLROnPlateau, under its arguments' names.
struct Plateau {
  double learning_rate = 0;
  std::string mode = "min";
  std::string threshold_mode = "rel";
  double threshold = 1e-4;
  double factor = 0.1;
  double min_lr = 0;
  double eps = 1e-8;
  int64_t patience = 10;
  int64_t cooldown = 0;

  struct State {
    double scale = 1;  ///< The factor on the learning rate.
    bool has_best = false;
    double best = 0;
    int64_t bad_evaluations = 0;
    int64_t cooldown_left = 0;
  } state;

  void visit(OptionVisitor& visit);
  void check() const;

  /// Takes an evaluation's metric.
  void observe(double metric);
  void serialize(const Archive& archive);
};

/// One of transformers' learning-rate schedules.
struct LrScheduler {
  /// The factor on the learning rate after `step` steps.
  std::function<double(int64_t step)> factor;

  std::shared_ptr<Plateau> plateau;  ///< Only for reduce_lr_on_plateau.
};

LrScheduler make_lr_scheduler(const ScheduleOptions& options, int64_t total_steps);

}  // namespace burnish
