#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// GRPO and its relatives: DAPO, Dr. GRPO, GSPO, CISPO, REINFORCE++ and ReMax.
std::unique_ptr<Algorithm> make_algorithm(const GrpoOptions& options, const Models& models);

}  // namespace burnish
