#pragma once

#include <string>
#include <vector>

#include "burnish/ops/backend.h"

namespace burnish::ops {

/// One row of `burnish check`.
struct Comparison {
  std::string name;
  double error = 0;
  double tolerance = 0;
};

/// Runs each of the back end's operators beside its plain definition, in float32 and bfloat16, on odd sizes.
/// With `real_sizes` it adds those of a real model.
std::vector<Comparison> check_operators(Backend backend, c10::Device device, bool real_sizes);

}  // namespace burnish::ops
