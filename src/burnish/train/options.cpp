#include "burnish/train/options.h"

namespace burnish {
namespace {

void check_interval(std::string_view strategy_name, const std::string& strategy, std::string_view name,
                    double steps) {
  require_one_of(strategy_name, strategy, {"no", "steps", "epoch"});
  if (strategy == "steps") require_positive(name, steps);
}

}  // namespace

void TrainingOptions::visit(OptionVisitor& visit) {
  schedule.visit(visit);
  optimizer.visit(visit);
  memory.visit(visit);
  visit("num_train_epochs", num_train_epochs);
  visit("max_steps", max_steps);
  visit("per_device_train_batch_size", per_device_train_batch_size);
  visit("per_device_eval_batch_size", per_device_eval_batch_size);
  visit("gradient_accumulation_steps", gradient_accumulation_steps);
  visit("dataloader_drop_last", dataloader_drop_last);
  visit("train_sampling_strategy", train_sampling_strategy);
  visit("seed", seed);
  visit("data_seed", data_seed);
  visit("logging_strategy", logging_strategy);
  visit("logging_steps", logging_steps);
  visit("logging_first_step", logging_first_step);
  visit("eval_strategy", eval_strategy);
  visit("eval_steps", eval_steps);
  visit("eval_delay", eval_delay);
  visit("eval_on_start", eval_on_start);
  visit("save_strategy", save_strategy);
  visit("save_steps", save_steps);
  visit("tf32", tf32);
  visit("full_determinism", full_determinism);
  visit("reward_model_bytes", reward_model_bytes);
  visit("profile_path", profile_path);
}

void TrainingOptions::check() const {
  schedule.check();
  optimizer.check();
  memory.check();
  if (max_steps <= 0) require_positive("num_train_epochs", num_train_epochs);
  require_at_least("per_device_train_batch_size", per_device_train_batch_size, 1);
  require_at_least("per_device_eval_batch_size", per_device_eval_batch_size, 1);
  require_at_least("gradient_accumulation_steps", gradient_accumulation_steps, 1);
  require_one_of("train_sampling_strategy", train_sampling_strategy,
                 {"random", "sequential", "group_by_length"});
  check_interval("logging_strategy", logging_strategy, "logging_steps", logging_steps);
  check_interval("eval_strategy", eval_strategy, "eval_steps", eval_steps.value_or(logging_steps));
  check_interval("save_strategy", save_strategy, "save_steps", save_steps);
}

}  // namespace burnish
