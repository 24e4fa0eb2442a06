#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// Supervised fine-tuning. The loss is the mean negative log-likelihood of a step's labelled tokens.
std::unique_ptr<Algorithm> make_algorithm(const SftOptions& options, const Models& models);

}  // namespace burnish
