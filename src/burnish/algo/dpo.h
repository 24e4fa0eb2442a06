#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// Direct preference optimisation and its relatives.
std::unique_ptr<Algorithm> make_algorithm(const DpoOptions& options, const Models& models);

}  // namespace burnish
