// Generated from python/burnish/configs by `make options`. Do not edit.
// docs/options.md describes each option.
// clang-format off
#pragma once

#include "burnish/core/options.h"

namespace burnish {

struct ScheduleOptions {
  double learning_rate = 5e-05;
  std::string lr_scheduler_type = "linear";
  Json lr_scheduler_kwargs;
  double warmup_steps = 0;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, learning_rate, lr_scheduler_type, lr_scheduler_kwargs, warmup_steps); }
  void check() const;
};

struct OptimizerOptions {
  std::string optim = "adamw_torch_fused";
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_epsilon = 1e-08;
  double weight_decay = 0.0;
  double max_grad_norm = 1.0;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, optim, adam_beta1, adam_beta2, adam_epsilon, weight_decay, max_grad_norm); }
  void check() const;
};

struct MemoryOptions {
  std::optional<bool> activation_checkpointing;
  bool activation_offloading = false;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> memory_budget;
  std::optional<int64_t> device_memory;
  std::optional<int64_t> max_live_sequences;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, activation_checkpointing, activation_offloading, micro_batch_tokens, memory_budget, device_memory, max_live_sequences); }
  void check() const;
};

struct TrainingOptions {
  ScheduleOptions schedule;
  OptimizerOptions optimizer;
  MemoryOptions memory;
  double num_train_epochs = 3.0;
  int64_t max_steps = -1;
  int64_t per_device_train_batch_size = 8;
  int64_t gradient_accumulation_steps = 1;
  bool dataloader_drop_last = false;
  std::string train_sampling_strategy = "random";
  int64_t seed = 42;
  std::optional<int64_t> data_seed;
  std::optional<bool> tf32;
  bool full_determinism = false;
  std::string logging_strategy = "steps";
  double logging_steps = 10;
  bool logging_first_step = false;
  std::string eval_strategy = "no";
  std::optional<double> eval_steps;
  double eval_delay = 0;
  bool eval_on_start = false;
  int64_t per_device_eval_batch_size = 8;
  std::string save_strategy = "steps";
  double save_steps = 500;
  int64_t reward_model_bytes = 0;
  std::optional<std::string> profile_path;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, schedule, optimizer, memory, num_train_epochs, max_steps, per_device_train_batch_size, gradient_accumulation_steps, dataloader_drop_last, train_sampling_strategy, seed, data_seed, tf32, full_determinism, logging_strategy, logging_steps, logging_first_step, eval_strategy, eval_steps, eval_delay, eval_on_start, per_device_eval_batch_size, save_strategy, save_steps, reward_model_bytes, profile_path); }
  void check() const;
};

}  // namespace burnish
