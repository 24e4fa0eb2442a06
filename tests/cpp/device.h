#pragma once

// The device that the tests run on: the CPU, unless the program is device_tests.

#include <gtest/gtest.h>

#include "burnish/core/tensor.h"

/// Skips the current test when the tests run on a GPU.
#define SKIP_ON_GPU(reason) \
  if (burnish::test_device().is_cuda()) GTEST_SKIP() << (reason)

namespace burnish {

/// device/main.cpp sets it from --device before any test is instantiated.
inline at::Device& test_device() {
  static at::Device device = at::kCPU;
  return device;
}

inline Tensor on_device(const Tensor& tensor) {
  return tensor.to(test_device());
}

}  // namespace burnish
