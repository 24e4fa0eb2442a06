#pragma once

#include "burnish/train/feed.h"
#include "burnish/train/memory_plan.h"
#include "burnish/train/optimizer.h"
#include "burnish/train/schedule.h"

namespace burnish {

/// The options that all trainers share, under transformers' names. An interval below 1 is a share of all
/// steps.
struct TrainingOptions {
  ScheduleOptions schedule;
  OptimizerOptions optimizer;
  MemoryOptions memory;

  double num_train_epochs = 3;
  int64_t max_steps = -1;
  int64_t per_device_train_batch_size = 8;
  int64_t per_device_eval_batch_size = 8;
  int64_t gradient_accumulation_steps = 1;
  bool dataloader_drop_last = false;
  std::string train_sampling_strategy = "random";
  uint64_t seed = 42;
  std::optional<uint64_t> data_seed;

  std::string logging_strategy = "steps";
  double logging_steps = 10;
  bool logging_first_step = false;
  std::string eval_strategy = "no";
  std::optional<double> eval_steps;  ///< Unset: `logging_steps`.
  double eval_delay = 0;
  bool eval_on_start = false;
  std::string save_strategy = "steps";
  double save_steps = 500;

  std::optional<bool> tf32;
  bool full_determinism = false;
  int64_t reward_model_bytes = 0;  ///< On this rank's device, for the memory plan.
  std::optional<std::string> profile_path;

  void visit(OptionVisitor& visit);
  void check() const;

  /// Makes the batch sizes those of all the replicas together, since every rank follows the whole batch.
  void take_replicas(int64_t replicas) {
    per_device_train_batch_size *= replicas;
    per_device_eval_batch_size *= replicas;
  }
};

}  // namespace burnish
