#pragma once

#include <vector>

#include "burnish/core/options.h"

namespace burnish {

/// The angle by which each of a head's `width` / 2 pairs turns for each position, from a transformers config.
std::vector<float> rope_frequencies(const Json& config, int64_t width);

}  // namespace burnish
