#pragma once

// The functions that need the CUDA runtime. A program links exactly one implementation: device/, no_device/,
// or the tests' emulator.

#include <c10/core/Device.h>

#include <functional>

#include "burnish/ops/cuda/available.h"
#include "burnish/ops/cuda/kernels.h"

namespace burnish::ops::cuda {

/// Launches a kernel on the device's current stream. The grid must not be empty.
void launch(c10::Device device, const Kernel& kernel, Grid grid);

/// Captures `work` as a CUDA graph without running it, and returns a function that replays the graph on the
/// current stream. If there is not enough memory for a graph, it returns an empty function.
std::function<void()> capture(c10::Device device, const std::function<void()>& work);

}  // namespace burnish::ops::cuda
