#pragma once

#include <vector>

#include "burnish/ops/check.h"

namespace burnish {

/// The rows of `burnish check`: each kernel against its plain definition, then a tiny random model's decoding
/// against its forward pass, graph against eager decoding, and a short GRPO run whose reward must rise.
std::vector<ops::Comparison> check_device(c10::Device device);

}  // namespace burnish
