#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// Trains a classifier with one label as a Bradley-Terry reward model.
std::unique_ptr<Algorithm> make_algorithm(const RewardOptions& options, const Models& models);

}  // namespace burnish
