#pragma once

#include "burnish/rollout/options.h"
#include "burnish/train/options.h"

namespace burnish {

/// What all RL trainers share. Batch sizes count completions, as in TRL.
struct RlOptions : TrainingOptions {
  RlOptions() { schedule.learning_rate = 1e-6; }

  GenerationOptions generation;
  std::optional<int64_t> num_generations_eval;
  std::optional<int64_t> generation_batch_size;
  std::optional<int64_t> steps_per_generation;  ///< In batches. Unset: `gradient_accumulation_steps`.
  bool shuffle_dataset = true;
  std::vector<std::string> reward_names;
  std::optional<std::vector<float>> reward_weights;
  bool mask_truncated_completions = false;
  bool reuse_rollout_activations = true;
  int64_t overlong_buffer_len = 0;
  double overlong_penalty_factor = 1;

  void visit(OptionVisitor& visit);
  void check() const;

  int64_t rollout_completions() const;
  int64_t rollout_batches() const { return rollout_completions() / per_device_train_batch_size; }
  int64_t rollout_prompts() const { return rollout_completions() / generation.num_generations; }

  /// Refuses a group of one, for `baseline`, which compares the completions of a prompt.
  void require_group(std::string_view baseline) const;
};

}  // namespace burnish
