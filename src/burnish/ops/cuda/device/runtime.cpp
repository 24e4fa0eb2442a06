#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <exception>
#include <memory>

#include "burnish/core/memory.h"
#include "burnish/ops/cuda/device.h"
#include "burnish/ops/cuda/device/entry.h"

namespace burnish::ops::cuda {
namespace {

/// Each graph has its own memory pool. Release it with the graph, or the allocator would keep it and never
/// use it again.
void delete_with_pool(at::cuda::CUDAGraph* graph) noexcept {
  try {
    const auto pool = std::unique_ptr<at::cuda::CUDAGraph>(graph)->pool();
    c10::cuda::CUDACachingAllocator::emptyCache(pool);
  } catch (const c10::Error&) {
    // The capture or the device has failed, and that error is already propagating.
  }
}

std::function<void()> capture_graph(c10::Device device, const std::function<void()>& work) {
  // The default stream cannot be captured.
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index());
  const c10::cuda::CUDAStreamGuard on_stream(stream);
  const std::shared_ptr<at::cuda::CUDAGraph> graph(new at::cuda::CUDAGraph, delete_with_pool);

  // Other threads, such as NCCL's watchdog, may go on calling CUDA.
  graph->capture_begin(/*pool=*/{0, 0}, cudaStreamCaptureModeThreadLocal);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  graph->capture_end();
  // cuBLAS's workspace is now in this graph's memory pool, and would prevent the pool from being freed.
  at::cuda::clearCublasWorkspaces();
  if (failure) std::rethrow_exception(failure);
  return [graph] { graph->replay(); };
}

}  // namespace

bool available() {
  return !lacks_kernel_image();
}

void launch(c10::Device device, const Kernel& kernel, Grid grid) {
  const c10::cuda::CUDAGuard on_device(device);
  C10_CUDA_CHECK(launch_on_stream(c10::cuda::getCurrentCUDAStream(), kernel, grid));
}

std::function<void()> capture(c10::Device device, const std::function<void()>& work) {
  // During a capture the allocator can neither use nor release the memory that it has cached. So running out
  // of memory here does not mean that the work is too large, and must not lower the run's limits.
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      return capture_graph(device, work);
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) throw;
    }
    c10::cuda::CUDACachingAllocator::emptyCache();
  }
  return {};
}

}  // namespace burnish::ops::cuda
