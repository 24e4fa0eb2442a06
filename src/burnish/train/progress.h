#pragma once

#include <functional>
#include <optional>

#include "burnish/core/metrics.h"
#include "burnish/parallel/world.h"

namespace burnish {

/// The loop's state and what it does next, like transformers' `TrainerState` and `TrainerControl`. An
/// observer may change the flags.
struct Progress {
  int64_t step = 0;
  int64_t max_steps = 0;
  double epoch = 0;
  int64_t epochs = 0;
  int64_t tokens = 0;
  int64_t logging_steps = 0;
  int64_t eval_steps = 0;
  int64_t save_steps = 0;
  double learning_rate = 0;

  bool should_log = false;
  bool should_evaluate = false;
  bool should_save = false;
  bool should_epoch_stop = false;
  bool should_training_stop = false;
};

enum class Event {
  train_begin,
  epoch_begin,
  step_begin,
  pre_optimizer_step,  ///< The gradients are complete, and not yet clipped.
  optimizer_step,
  step_end,  ///< With that step's metrics.
  log,       ///< With the means since the last.
  evaluate,  ///< The observer evaluates, and returns the metric that a schedule may watch.
  save,      ///< The observer saves.
  epoch_end,
  fault,  ///< An exception is about to end the run. The observer may save the last complete step.
  train_end,
};

using Observer = std::function<std::optional<double>(Event, Progress&, const Metrics&)>;

/// Wraps an observer for several ranks. If it throws on one, it throws on all. A flag that any rank changes
/// is changed on all, and all get rank 0's result.
Observer synchronized_observer(Observer observer, const World& world);

}  // namespace burnish
