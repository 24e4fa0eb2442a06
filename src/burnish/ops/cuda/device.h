#pragma once

// All that needs CUDA itself. A program links one definition of these: device/, no_device/, or the tests'.

#include <c10/core/Device.h>

#include <functional>

#include "burnish/ops/cuda/available.h"
#include "burnish/ops/cuda/kernels.h"

namespace burnish::ops::cuda {

/// Queues a kernel on the device's current stream. The grid is not empty.
void launch(c10::Device device, const Kernel& kernel, Grid grid);

/// Records `work` as a graph without running it. The result queues that graph on the current stream.
/// If there is no memory for a graph, the result is `work` itself.
std::function<void()> capture(c10::Device device, const std::function<void()>& work);

}  // namespace burnish::ops::cuda
