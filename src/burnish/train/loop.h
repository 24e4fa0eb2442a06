#pragma once

#include "burnish/train/lr_scheduler.h"
#include "burnish/train/training_flow.h"

namespace burnish {

/// Runs an algorithm's steps over a dataset, and notifies an observer of each event.
class TrainingLoop {
 public:
  /// Starts the algorithm. Running out of memory will lower the plan's limits.
  TrainingLoop(Algorithm& algorithm, const Task& task, MemoryPlan& plan, const Mesh& mesh, Observer observer,
               CustomLoss custom_loss = {});

  /// Returns the run's summary metrics. On an exception it rolls back to the last complete step if it can,
  /// and sends `Event::fault` before rethrowing.
  Metrics run();

  /// Everything that a run needs to resume, apart from the policy's weights. Call it only between steps.
  void serialize(const Archive& archive);

  /// Continues with the same algorithm under other options. Call it only on `Event::step_begin`.
  void set_algorithm(Algorithm& algorithm);

  void release_rollout_memory() { runner_.release_rollout_memory(); }

 private:
  /// The state that a step changes before it updates any weights.
  void serialize_progress(const Archive& archive);

  std::optional<double> notify(Event event, const Metrics& metrics = {});
  void write_trace(const std::filesystem::path& file) const;
  void run_epoch();
  void run_step();
  Metrics try_step();
  void maybe_log_evaluate_save();
  Metrics with_latest(const Metrics& metrics) const;
  Metrics summary() const;

  const TrainingOptions& options() const { return algorithm_->options(); }

  Algorithm* algorithm_;
  World world_;
  Observer observer_;
  CustomLoss custom_loss_;
  TrainingFlow flow_;
  LrScheduler lr_scheduler_;
  DataLoader loader_;
  Task task_;
  double gemm_rate_;
  int64_t state_bytes_;
  Profiler profiler_;
  ModelRunner runner_;
  MetricMeans since_log_;
  MetricMeans whole_run_;
  Metrics latest_;
  int64_t skipped_ = 0;
  int64_t skipped_in_a_row_ = 0;
  double earlier_seconds_ = 0;  ///< The run's time before it was resumed.
  double flops_ = 0;            ///< Of all ranks.
  bool can_be_saved_ = true;
};

}  // namespace burnish
