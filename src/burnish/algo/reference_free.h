#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

// These two need no reference model. Each adds a loss of pairs to the chosen text's negative log-likelihood.

/// Odds ratio preference optimisation.
std::unique_ptr<Algorithm> make_algorithm(const OrpoOptions& options, const Models& models);

/// Contrastive preference optimisation, with SimPO and AlphaPO.
std::unique_ptr<Algorithm> make_algorithm(const CpoOptions& options, const Models& models);

}  // namespace burnish
