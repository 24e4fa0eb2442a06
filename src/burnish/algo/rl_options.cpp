#include "burnish/algo/rl_options.h"

namespace burnish {

void RlOptions::visit(OptionVisitor& visit) {
  TrainingOptions::visit(visit);
  generation.visit(visit);
  visit("num_generations_eval", num_generations_eval);
  visit("generation_batch_size", generation_batch_size);
  visit("steps_per_generation", steps_per_generation);
  visit("shuffle_dataset", shuffle_dataset);
  visit("reward_names", reward_names);
  visit("reward_weights", reward_weights);
  visit("mask_truncated_completions", mask_truncated_completions);
  visit("reuse_rollout_activations", reuse_rollout_activations);
  visit("overlong_buffer_len", overlong_buffer_len);
  visit("overlong_penalty_factor", overlong_penalty_factor);
}

int64_t RlOptions::rollout_completions() const {
  return generation_batch_size.value_or(per_device_train_batch_size *
                                        steps_per_generation.value_or(gradient_accumulation_steps));
}

void RlOptions::check() const {
  TrainingOptions::check();
  generation.check();
  require_positive("temperature", generation.temperature);
  require_at_least("num_generations_eval", num_generations_eval.value_or(1), 1);
  require_at_least("steps_per_generation", steps_per_generation.value_or(1), 1);
  require_at_least("generation_batch_size", rollout_completions(), 1);
  require_between("overlong_buffer_len", overlong_buffer_len, 0, generation.max_completion_length);
  require(rollout_completions() % per_device_train_batch_size == 0,
          "generation_batch_size, {}, must be a multiple of per_device_train_batch_size, {}.",
          rollout_completions(), per_device_train_batch_size);
  require(steps_per_generation.value_or(rollout_batches()) == rollout_batches(),
          "generation_batch_size and steps_per_generation disagree. Set only one of them.");
  require(rollout_completions() % generation.num_generations == 0,
          "A rollout has {} completions (per_device_train_batch_size times steps_per_generation, or else "
          "gradient_accumulation_steps), which must be a multiple of num_generations, {}.",
          rollout_completions(), generation.num_generations);
  require(!reward_weights || reward_names.empty() || reward_weights->size() == reward_names.size(),
          "reward_weights must have one weight for each of the {} reward functions.", reward_names.size());
  require(
      train_sampling_strategy != "group_by_length",
      "train_sampling_strategy cannot be group_by_length in an RL trainer, which learns lengths only as it "
      "generates.");
}

void RlOptions::require_group(std::string_view baseline) const {
  require(generation.num_generations >= 2,
          "{} compares the completions of a prompt, so num_generations must be at least 2, but is {}.",
          baseline, generation.num_generations);
}

}  // namespace burnish
