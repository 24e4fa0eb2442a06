#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// PPO, with a value head on the policy or with `models.critic`.
std::unique_ptr<Algorithm> make_algorithm(const PpoOptions& options, const Models& models);

}  // namespace burnish
