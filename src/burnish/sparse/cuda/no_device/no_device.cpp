// The implementation of launch.h for builds without CUDA.

#include <stdexcept>

#include "burnish/sparse/cuda/launch.h"

namespace burnish::sparse::cuda {

void launch(c10::Device /*device*/, const Kernel& /*kernel*/, int64_t /*blocks*/) {
  throw std::logic_error("This build of Burnish has no CUDA kernels.");
}

}  // namespace burnish::sparse::cuda
