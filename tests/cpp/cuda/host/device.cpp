// The CUDA back end's device library for CPU tensors: it runs the kernels' own source on the host.

#include "burnish/ops/cuda/device.h"

#include <mutex>
#include <stdexcept>

#include "cuda/host/builtins.h"
// After the built-ins.
#include "burnish/ops/cuda/kernels/all.cuh"

namespace burnish::ops::cuda {

bool available() {
  return false;  // So that a real GPU is never given these kernels. Tests name Backend::cuda themselves.
}

void launch(c10::Device device, const Kernel& kernel, Grid grid) {
  if (!device.is_cpu() || min({grid.x, grid.y, grid.z}) < 1 || grid.x > INT32_MAX ||
      max(grid.y, grid.z) > 65535) {
    throw std::logic_error("A launch has the wrong device, or a grid that CUDA would refuse.");
  }
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  gridDim = {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y), static_cast<unsigned>(grid.z)};
  std::visit(
      [&]<typename Arguments>(const Arguments& arguments) {
        for (int64_t block = 0; block < grid.x * grid.y * grid.z; ++block) {
          blockIdx = {static_cast<unsigned>(block % grid.x), static_cast<unsigned>(block / grid.x % grid.y),
                      static_cast<unsigned>(block / grid.x / grid.y)};
          on_host::run_block(threads_of<Arguments>, [&] { run(arguments); });
        }
      },
      kernel);
}

std::function<void()> capture(c10::Device /*device*/, const std::function<void()>& work) {
  return work;
}

}  // namespace burnish::ops::cuda
