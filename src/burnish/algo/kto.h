#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// Kahneman-Tversky optimisation. A row has two sequences: its prompt with its own completion, and with
/// another row's. Its `margin` is its label: 1 if the completion is desirable, and otherwise 0.
std::unique_ptr<Algorithm> make_algorithm(const KtoOptions& options, const Models& models);

}  // namespace burnish
