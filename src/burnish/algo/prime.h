#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// PRIME. `models.reward_model` is its implicit process reward model, a language model that is trained
/// online.
std::unique_ptr<Algorithm> make_algorithm(const PrimeOptions& options, const Models& models);

}  // namespace burnish
