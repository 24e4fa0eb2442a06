#pragma once

#include "burnish/train/course.h"

namespace burnish {

/// Runs an algorithm's steps over a dataset, and tells an observer of each event.
class Loop {
 public:
  /// It resets the algorithm. Running out of memory lowers the plan's limits.
  Loop(Algorithm& algorithm, Dataset& dataset, MemoryPlan& plan, const Mesh& mesh, Observer observer);

  /// Returns the run's summary. Before an exception leaves it, it goes back to the last whole step if it can,
  /// and tells the observer with `Event::fault`.
  Metrics run();

  /// All that a run needs to go on, apart from the policy's own weights. It is whole only between steps.
  void carry(const Archive& archive);

  /// Goes on with the same algorithm under other options. Only for `Event::step_begin`.
  void set_algorithm(Algorithm& algorithm);

  /// Frees the memory that it keeps between steps only for speed.
  void make_room() { runner_.tape().release(); }

 private:
  /// The part of that which is small, and changes in a step before the weights do.
  void carry_position(const Archive& archive);

  std::optional<double> notify(Event event, const Metrics& metrics = {});
  void write_trace(const std::filesystem::path& file) const;
  void run_epoch();
  void run_step();
  Metrics take_step();
  void do_what_is_due();
  Metrics with_latest(const Metrics& metrics) const;
  Metrics summary() const;

  const TrainingOptions& options() const { return algorithm_->options(); }

  Algorithm* algorithm_;
  World world_;
  Observer observer_;
  Course course_;
  Schedule schedule_;
  Feed feed_;
  double gemm_rate_;
  int64_t state_bytes_;
  Meter meter_;
  Runner runner_;
  MetricMeans since_log_;
  MetricMeans whole_run_;
  Metrics latest_;
  int64_t skipped_ = 0;
  int64_t skipped_in_a_row_ = 0;
  double earlier_seconds_ = 0;  ///< Before the run was resumed.
  double flops_ = 0;            ///< Of all ranks.
  bool can_be_saved_ = true;
};

}  // namespace burnish
