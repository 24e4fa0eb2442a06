#pragma once

#include "burnish/algo/replaying.h"

namespace burnish {

struct GrpoOptions : ReplayOptions {
  std::string loss_type = "dapo";
  std::string scale_rewards = "group";
  std::string multi_objective_aggregation = "sum_then_normalize";
  std::string importance_sampling_level = "token";
  std::optional<double> delta;
  bool use_bias_correction_kl = true;
  double entropy_coef = 0;
  bool filter_groups = false;
  int64_t max_num_gen_batches = 10;
  std::string adv_estimator = "grpo";
  double gamma = 1;  ///< For reinforce_plus_plus.

  void visit(OptionVisitor& visit);
  void check() const;
};

/// GRPO and its relatives: DAPO, Dr. GRPO, GSPO, CISPO, REINFORCE++ and ReMax.
std::unique_ptr<Algorithm> make_algorithm(const GrpoOptions& options, const Models& models);

}  // namespace burnish
