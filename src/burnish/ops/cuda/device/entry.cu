#include "burnish/ops/cuda/device/entry.h"
#include "burnish/ops/cuda/kernels/all.cuh"

namespace burnish::ops::cuda {

/// Without a minimum of one block per SM, ptxas spills the sampler's registers to fit two blocks.
template <typename Arguments>
constexpr int min_blocks = std::is_same_v<Arguments, Sample> ? 1 : 0;

template <typename Arguments>
__global__ void __launch_bounds__(threads_of<Arguments>, min_blocks<Arguments>)
    entry(const Arguments arguments) {
  run(arguments);
}

bool lacks_kernel_image() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, entry<AdamW>);
  cudaGetLastError();
  return error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction;
}

cudaError_t launch_on_stream(cudaStream_t stream, const Kernel& kernel, Grid grid) {
  std::visit(
      [&](auto arguments) {
        entry<<<dim3(grid.x, grid.y, grid.z), threads_of<decltype(arguments)>, 0, stream>>>(arguments);
      },
      kernel);
  return cudaGetLastError();
}

}  // namespace burnish::ops::cuda
