#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// REINFORCE with a leave-one-out baseline, as in TRL. The KL penalty is part of the reward, and a whole
/// completion is one action.
std::unique_ptr<Algorithm> make_algorithm(const RlooOptions& options, const Models& models);

}  // namespace burnish
