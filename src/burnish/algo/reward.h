#pragma once

#include "burnish/algo/reference.h"
#include "burnish/train/algorithm.h"

namespace burnish {

struct RewardOptions : TrainingOptions {
  RewardOptions() { schedule.learning_rate = 1e-4; }

  std::optional<double> center_rewards_coefficient;

  void visit(OptionVisitor& visit);
};

/// Trains a classifier with one label as a Bradley-Terry reward model.
std::unique_ptr<Algorithm> make_algorithm(const RewardOptions& options, const Models& models);

}  // namespace burnish
