// The implementation of device.h for builds without CUDA.

#include <stdexcept>

#include "burnish/ops/cuda/device.h"

namespace burnish::ops::cuda {

bool available() {
  return false;
}

void launch(c10::Device /*device*/, const Kernel& /*kernel*/, Grid /*grid*/) {
  throw std::logic_error("This build of Burnish has no CUDA kernels.");
}

std::function<void()> capture(c10::Device /*device*/, const std::function<void()>& /*work*/) {
  return {};
}

}  // namespace burnish::ops::cuda
