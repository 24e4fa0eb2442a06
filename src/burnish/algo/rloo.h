#pragma once

#include <array>

#include "burnish/algo/replaying.h"

namespace burnish {

struct RlooOptions : ReplayOptions {
  RlooOptions() {
    generation.num_generations = 2;
    beta = 0.05;
  }

  bool normalize_advantages = false;
  std::optional<std::array<double, 2>> reward_clip_range;

  void visit(OptionVisitor& visit);
  void check() const;
};

/// REINFORCE with a leave-one-out baseline, as in TRL: the KL is part of the reward, and a sequence is one
/// action.
std::unique_ptr<Algorithm> make_algorithm(const RlooOptions& options, const Models& models);

}  // namespace burnish
