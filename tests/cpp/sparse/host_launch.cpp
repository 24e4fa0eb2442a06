// Implements launch.h for CPU tensors, by running the CUDA kernels' source on the host.

#include <stdexcept>

#include "burnish/sparse/cuda/launch.h"
#include "cuda/host/builtins.h"

namespace burnish::sparse::cuda {

using ops::cuda::__float_as_uint;
using ops::cuda::__shfl_xor_sync;
using ops::cuda::__uint_as_float;
using ops::cuda::blockIdx;
using ops::cuda::Index;

inline void __syncwarp(int line = __builtin_LINE()) {
  on_host::exchange_in_warp(line, {});
}

inline int32_t atomicCAS(int32_t* word, int32_t expected, int32_t desired) {
  return std::exchange(*word, *word == expected ? desired : *word);
}

inline void atomicMin(int32_t* word, int32_t value) {
  *word = std::min(*word, value);
}

}  // namespace burnish::sparse::cuda

// This must come after the emulated built-ins.
#include "burnish/sparse/cuda/kernels.cuh"

namespace burnish::sparse::cuda {

void launch(c10::Device device, const Kernel& kernel, int64_t blocks) {
  if (!device.is_cpu() || blocks < 1 || blocks > INT32_MAX) {
    throw std::logic_error("A launch has the wrong device, or a grid that CUDA would refuse.");
  }
  std::visit(
      [&](const auto& arguments) {
        // Run the blocks in reverse, since no result may depend on their order.
        for (int64_t block = blocks - 1; block >= 0; --block) {
          blockIdx = {static_cast<unsigned>(block), 0, 0};
          on_host::run_block(block_threads, [&] { run(arguments); });
        }
      },
      kernel);
}

}  // namespace burnish::sparse::cuda
