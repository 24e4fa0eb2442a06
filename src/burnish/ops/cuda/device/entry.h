#pragma once

#include <cuda_runtime_api.h>

#include "burnish/ops/cuda/kernels.h"

namespace burnish::ops::cuda {

/// Whether the current GPU is one that the kernels were not compiled for.
bool lacks_kernel_image();

cudaError_t launch_on_stream(cudaStream_t stream, const Kernel& kernel, Grid grid);

}  // namespace burnish::ops::cuda
