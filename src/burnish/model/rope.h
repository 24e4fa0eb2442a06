#pragma once

#include <vector>

#include "burnish/core/options.h"

namespace burnish {

/// RoPE's inverse frequencies [width / 2] for heads of `width`, from a transformers config.
std::vector<float> rope_frequencies(const Json& config, int64_t width);

}  // namespace burnish
