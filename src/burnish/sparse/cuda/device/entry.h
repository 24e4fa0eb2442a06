#pragma once

#include <cuda_runtime_api.h>

#include "burnish/sparse/cuda/kernels.h"

namespace burnish::sparse::cuda {

cudaError_t launch_on_stream(cudaStream_t stream, const Kernel& kernel, int64_t blocks);

}  // namespace burnish::sparse::cuda
