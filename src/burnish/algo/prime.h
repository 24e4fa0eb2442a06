#pragma once

#include "burnish/algo/mini_batched.h"

namespace burnish {

struct PrimeOptions : MiniBatchOptions {
  PrimeOptions() {
    generation.num_generations = 4;
    clip_ratio_c = 3;
    entropy_coef = 0.001;
  }

  std::string prm_update = "before";  ///< Or "after": when the reward model learns, against scoring.
  double prm_learning_rate = 1e-6;
  double prm_beta = 0.05;
  double prm_max_grad_norm = 10;
  double reward_dpo_coef = 5;
  double reward_gt_coef = 5;
  bool filter_accuracy = true;
  bool filter_truncate = true;
  double accuracy_lower_bound = 0.2;
  double accuracy_upper_bound = 0.8;
  int64_t oversample_factor = 4;

  void visit(OptionVisitor& visit);
  void check() const;

  /// How many prompts are sampled for each that is kept.
  int64_t oversampling() const { return filter_accuracy || filter_truncate ? oversample_factor : 1; }
};

/// PRIME. `models.second` is the implicit process reward model, a language model that is trained online.
std::unique_ptr<Algorithm> make_algorithm(const PrimeOptions& options, const Models& models);

}  // namespace burnish
