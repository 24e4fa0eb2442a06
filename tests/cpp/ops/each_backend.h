#pragma once

#include <gtest/gtest.h>

#include "burnish/core/error.h"
#include "burnish/ops/trial.h"
#include "device.h"

namespace burnish::ops {

/// A test that runs on the plain definitions and on the test device's kernels.
class EachBackend : public testing::TestWithParam<Backend> {
 protected:
  const Backend backend = GetParam();
  const at::Device device = test_device();
  const RandomInputs random{.device = device};
};

inline Backend fused_backend() {
  return choose_backend(test_device(), /*use_fused_kernels=*/true);
}

inline auto both_backends() {
  return testing::Values(Backend::plain, fused_backend());
}

inline std::string backend_name(const testing::TestParamInfo<Backend>& info) {
  return info.param == Backend::plain ? "plain" : "fused";
}

inline testing::AssertionResult agree(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5) {
  const double error = relative_error(actual.detach(), expected.detach());
  return testing::AssertionResult(error <= tolerance) << "the relative error is " << error;
}

/// A copy whose gradient autograd will keep.
inline Tensor leaf(const Tensor& tensor) {
  return tensor.clone().requires_grad_();
}

}  // namespace burnish::ops
