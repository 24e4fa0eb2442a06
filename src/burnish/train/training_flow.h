#pragma once

#include "burnish/core/archive.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// Counts a run's epochs and steps, and decides when to log, evaluate and save, as transformers'
/// `DefaultFlowCallback` does.
class TrainingFlow {
 public:
  /// `rows` is the size of the data. A stream has none, and counts as one epoch of `max_steps`.
  TrainingFlow(const TrainingOptions& options, const BatchShape& shape, std::optional<int64_t> rows);

  Progress progress;

  bool has_epoch_left() const;
  bool has_step_left_in_epoch() const;
  int64_t next_step_batches() const;
  double rows_done() const;

  /// Applies options that changed in mid-run. The batch shape must stay the same.
  void set_options(const TrainingOptions& options, const BatchShape& shape);

  void begin_epoch();
  void end_step(int64_t tokens);
  void end_epoch();

  /// A checkpoint's batches may have been of another size, if it had another number of replicas.
  void serialize(const Archive& archive);

 private:
  void plan_steps();
  void serialize_shape(const Archive& archive);

  TrainingOptions options_;
  BatchShape shape_;
  std::optional<int64_t> rows_;
  int64_t epoch_batches_;
  int64_t extra_steps_ = 0;  ///< After a resume with another batch size: the steps taken so far, less those
                             ///< that this size would have taken.
  int64_t epoch_ = 0;
  int64_t batches_in_epoch_ = 0;
  int64_t batches_done_ = 0;
  bool is_in_epoch_ = false;
};

}  // namespace burnish
