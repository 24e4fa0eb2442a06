#pragma once

#include <gtest/gtest.h>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "device.h"

namespace burnish::ops {

/// Standard normal values in float32, which are the same on any device.
inline Tensor random_floats(at::IntArrayRef sizes) {
  return on_device(at::randn(sizes));
}

/// Runs for each compute dtype, from a fixed seed. On the CPU, Backend::cuda runs the kernels' source.
class CudaTest : public testing::TestWithParam<at::ScalarType> {
 protected:
  void SetUp() override { at::manual_seed(7); }

  static Tensor random(at::IntArrayRef sizes) { return random_floats(sizes).to(GetParam()); }

  /// `results(backend)` returns tensors that must agree with the plain back end's, to the precision of their
  /// dtype. The error is relative to the largest magnitude, or to 1 if that is larger.
  template <typename Results>
  static void expect_plain_results(const Results& results, double roundings = 1) {
    const std::vector<Tensor> expected = results(Backend::plain);
    const std::vector<Tensor> actual = results(Backend::cuda);
    for (size_t i = 0; i < expected.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "result " << i << " of shape " << expected[i].sizes());
      ASSERT_EQ(actual[i].sizes(), expected[i].sizes());
      ASSERT_EQ(actual[i].scalar_type(), expected[i].scalar_type());
      EXPECT_TRUE(actual[i].is_contiguous());
      if (expected[i].numel() == 0) continue;
      const Tensor exact = expected[i].to(at::kDouble);
      const Tensor error = (actual[i] - exact).abs().max() / exact.abs().max().clamp_min(1);
      const double last_place = actual[i].dtype() == at::kHalf ? 0x1p-10 : 0x1p-7;
      EXPECT_LE(error.item<double>(), actual[i].element_size() == 2 ? roundings * last_place : 3e-6);
    }
  }
};

}  // namespace burnish::ops
