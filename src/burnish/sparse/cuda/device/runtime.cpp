#include <c10/cuda/CUDAGuard.h>

#include "burnish/sparse/cuda/device/entry.h"
#include "burnish/sparse/cuda/launch.h"

namespace burnish::sparse::cuda {

void launch(c10::Device device, const Kernel& kernel, int64_t blocks) {
  const c10::cuda::CUDAGuard on_device(device);
  C10_CUDA_CHECK(launch_on_stream(c10::cuda::getCurrentCUDAStream(), kernel, blocks));
}

}  // namespace burnish::sparse::cuda
