#pragma once

#include "burnish/algo/mini_batched.h"

namespace burnish {

struct PpoOptions : MiniBatchOptions {
  PpoOptions() {
    schedule.learning_rate = 3e-6;
    generation = {.num_generations = 1, .max_completion_length = 53, .temperature = 0.7};
    num_ppo_epochs = 4;
  }

  std::optional<int64_t> total_episodes;
  double kl_coef = 0.05;
  std::string kl_estimator = "k1";
  bool adap_kl_ctrl = false;
  double kl_target = 6;  ///< For a whole completion.
  double kl_horizon = 10000;
  double cliprange_value = 0.2;
  double vf_coef = 0.1;
  double gamma = 1;
  double lam = 0.95;
  bool whiten_rewards = false;
  std::optional<double> missing_eos_penalty;
  std::optional<double> critic_learning_rate;

  void visit(OptionVisitor& visit);
  void check() const;
};

/// PPO, with a value head on the policy's trunk or with `models.second` as a separate critic.
std::unique_ptr<Algorithm> make_algorithm(const PpoOptions& options, const Models& models);

}  // namespace burnish
