#pragma once

#include <c10/core/Device.h>

#include "burnish/sparse/cuda/kernels.h"

namespace burnish::sparse::cuda {

/// Launches a kernel on the device's current stream, with one or more blocks of `block_threads`. A program
/// links exactly one implementation: device/, no_device/, or the tests' emulator.
void launch(c10::Device device, const Kernel& kernel, int64_t blocks);

}  // namespace burnish::sparse::cuda
