#pragma once

// Compares each operator's kernel with its plain definition, for `burnish check` and the tests.

#include <span>
#include <string>
#include <vector>

#include "burnish/ops/trial.h"

namespace burnish::ops {

/// The largest relative error of one operator in one dtype.
struct Comparison {
  std::string name;
  double error = 0;
  double tolerance = 0;
};

/// Small, odd sizes, which reach the kernels' edge cases. `with_real_model` adds those of SmolLM2-135M.
std::vector<TrialSizes> check_sizes(bool with_real_model);

/// Runs the operator on `backend` and on the plain back end, at each size. Returns a comparison for each
/// compute dtype that the back end has on the device.
std::vector<Comparison> compare_with_plain(const TrialOperator& checked, Backend backend, at::Device device,
                                           std::span<const TrialSizes> sizes);

}  // namespace burnish::ops
