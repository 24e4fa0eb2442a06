#include "burnish/sparse/cuda/device/entry.h"
#include "burnish/sparse/cuda/kernels.cuh"

namespace burnish::sparse::cuda {

template <typename Arguments>
__global__ void __launch_bounds__(block_threads) entry(const Arguments arguments) {
  run(arguments);
}

cudaError_t launch_on_stream(cudaStream_t stream, const Kernel& kernel, int64_t blocks) {
  std::visit([&](auto arguments) { entry<<<blocks, block_threads, 0, stream>>>(arguments); }, kernel);
  return cudaGetLastError();
}

}  // namespace burnish::sparse::cuda
