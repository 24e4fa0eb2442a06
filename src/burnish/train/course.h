#pragma once

#include "burnish/core/archive.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// A run's way through its epochs and steps, and when it is due to log, evaluate and save, as in
/// transformers.
class Course {
 public:
  /// `rows` is the size of the data. A stream has none, and counts as one epoch of `max_steps`.
  Course(const TrainingOptions& options, const Cadence& cadence, std::optional<int64_t> rows);

  Progress progress;

  bool has_epoch_left() const;
  bool has_step_left_in_epoch() const;
  int64_t next_step_batches() const;
  double rows_done() const;

  /// For options that change in mid-run. The steps must stay as they are.
  void set_options(const TrainingOptions& options, const Cadence& cadence);

  void begin_epoch();
  void end_step(int64_t tokens);
  void end_epoch();

  /// A checkpoint's batches may have been of another size, if it had another number of replicas.
  void carry(const Archive& archive);

 private:
  void plan_steps();
  void carry_cadence(const Archive& archive);

  TrainingOptions options_;
  Cadence cadence_;
  std::optional<int64_t> rows_;
  int64_t epoch_batches_;
  int64_t extra_steps_ = 0;  ///< How many more the rows so far took than they would in batches of this size.
  int64_t epoch_ = 0;
  int64_t batches_in_epoch_ = 0;
  int64_t batches_done_ = 0;
  bool is_in_epoch_ = false;
};

}  // namespace burnish
