// Registers and launches kernels. Burnish's own run from their source, on the host.

#include "kernels.h"

#include <atomic>
#include <map>
#include <typeinfo>
#include <unordered_map>

#include "burnish/ops/cuda/device.h"
#include "burnish/sparse/cuda/launch.h"
#include "device.h"

namespace stand_in {
namespace {

constexpr int least_burnish_capability = 75;

/// Makes the work of one launch from the kernel's only argument.
using Emulator = Work (*)(const void* arguments, dim3 grid);

struct Function {
  const char* name = "unregistered kernel";
  size_t dynamic_shared_bytes = static_shared_bytes;
  bool is_resolved = false;
  Emulator emulator = nullptr;  ///< Only for Burnish's.
};

struct LaunchConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

using Functions = std::unordered_map<const void*, Function>;

thread_local LaunchConfiguration pushed_configuration;
std::atomic<bool> has_sampled = false;

template <typename Arguments>
Work emulate(const void* arguments, dim3 grid) {
  if (!settings().has_values && !std::is_same_v<Arguments, burnish::ops::cuda::Sample>) return nullptr;
  if (!settings().has_values) return [] { return has_sampled = true; };
  return [copy = *static_cast<const Arguments*>(arguments), grid] {
    if constexpr (std::is_constructible_v<burnish::ops::cuda::Kernel, Arguments>) {
      burnish::ops::cuda::launch(c10::kCPU, copy, {grid.x, grid.y, grid.z});
    } else {
      burnish::sparse::cuda::launch(c10::kCPU, copy, grid.x);
    }
    return true;
  };
}

/// Each of Burnish's kernels is `entry(Arguments)`.
template <typename... Arguments>
Emulator find_emulator(const std::string& name, std::type_identity<std::variant<Arguments...>> /*kernels*/) {
  for (const auto& [type, emulator] : {std::pair(typeid(Arguments).name(), &emulate<Arguments>)...}) {
    if (name.ends_with("(" + demangled(type) + ")")) return emulator;
  }
  return nullptr;
}

Function function_at(const void* address) {
  const auto lock = lock_state();
  Function& function = process_wide<Functions>()[address];
  if (!std::exchange(function.is_resolved, true)) {
    const std::string name = demangled(function.name);
    function.emulator = find_emulator(name, std::type_identity<burnish::ops::cuda::Kernel>());
    if (!function.emulator)
      function.emulator = find_emulator(name, std::type_identity<burnish::sparse::cuda::Kernel>());
  }
  return function;
}

bool lacks_image(const Function& function) {
  return function.emulator && settings().capability < least_burnish_capability;
}

cudaError_t launch_kernel(const void* address, const LaunchConfiguration& launch, void** arguments) {
  const Function function = function_at(address);
  const auto [grid, block, shared_bytes, stream] = launch;
  if (std::min({grid.x, grid.y, grid.z}) == 0 || grid.x > INT32_MAX || std::max(grid.y, grid.z) > 65535 ||
      block.x * block.y * block.z > 1024 || shared_bytes > function.dynamic_shared_bytes) {
    return reject(cudaErrorInvalidConfiguration,
                  "the grid, block or shared memory of " + demangled(function.name));
  }
  if (lacks_image(function)) return reject(cudaErrorNoKernelImageForDevice, "a kernel for later GPUs");
  if (!function.emulator) return launch_library_kernel(stream, function.name);
  count_blocks(function.name, int64_t{grid.x} * grid.y * grid.z);
  return enqueue(stream, function.name, function.emulator(arguments[0], grid));
}

}  // namespace

cudaError_t launch_library_kernel(cudaStream_t stream, const char* name) {
  if (computes())
    return reject(cudaErrorNotSupported, "a kernel that values.py did not see: " + demangled(name));
  return enqueue(stream, name, nullptr);
}

bool take_has_sampled() {
  return has_sampled.exchange(false);
}

extern "C" {

// The code that nvcc generates calls those whose names begin with underscores.

void* __cudaRegisterFatBinary(void* binary) {
  return binary;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

char __cudaInitModule() {
  return 1;
}

void __cudaRegisterFunction(void* /*binary*/, const void* address, char* /*device_function*/,
                            const char* name) {
  const auto lock = lock_state();
  process_wide<Functions>()[address].name = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* address) {
  *kernel = address;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed_configuration.grid;
  *block = pushed_configuration.block;
  *shared_bytes = pushed_configuration.shared_bytes;
  *stream = pushed_configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* address, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return launch_kernel(address, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t cudaLaunchKernel(const void* address, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch_kernel(address, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* address, void** arguments) {
  return launch_kernel(address, {launch->gridDim, launch->blockDim, launch->dynamicSmemBytes, launch->stream},
                       arguments);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* address) {
  create_context();
  if (lacks_image(function_at(address))) return set_error(cudaErrorNoKernelImageForDevice);
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = static_cast<int>(settings().capability);
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->maxDynamicSharedSizeBytes = static_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* address, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > most_shared_bytes())
    return reject(cudaErrorInvalidValue, "more shared memory than the GPU has");
  const auto lock = lock_state();
  process_wide<Functions>()[address].dynamic_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks);
}

}  // extern "C"
}  // namespace stand_in
