// Device memory, pinned memory and copies. Without values, device memory is address space that cannot be
// read.

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <random>
#include <span>
#include <vector>

#include "device.h"
#include "kernels.h"
#include "streams.h"

namespace stand_in {
namespace {

constexpr int64_t context_bytes = 600 << 20;  // About what a real CUDA context takes.
constexpr size_t most_filled_bytes = 32 << 20;

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
};

struct Memory {
  std::map<const char*, Allocation> allocations;
  int64_t used_bytes = context_bytes;
};

cudaMemoryType type_of(const void* pointer) {
  const auto lock = lock_state();
  const auto& allocations = process_wide<Memory>().allocations;
  const auto* address = static_cast<const char*>(pointer);
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return cudaMemoryTypeUnregistered;
  --found;
  return address < found->first + found->second.bytes ? found->second.type : cudaMemoryTypeUnregistered;
}

cudaError_t allocate(void** pointer, Allocation allocation) {
  if (forbids_unsafe_calls())
    return reject(cudaErrorStreamCaptureUnsupported, "an allocation during graph capture");
  const bool is_readable = settings().has_values || allocation.type == cudaMemoryTypeHost;
  *pointer = mmap(nullptr, allocation.bytes, is_readable ? PROT_READ | PROT_WRITE : PROT_NONE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return reject(cudaErrorUnknown, "an allocation for which mmap fails");
  // As floats these bytes are NaN.
  if (settings().has_values && allocation.bytes <= most_filled_bytes)
    std::memset(*pointer, 0xff, allocation.bytes);
  const auto lock = lock_state();
  process_wide<Memory>().allocations[static_cast<char*>(*pointer)] = allocation;
  return cudaSuccess;
}

/// Like the real calls, it first waits for the whole device.
cudaError_t release(void* pointer) {
  if (const cudaError_t error = synchronize_device()) return error;
  const auto lock = lock_state();
  const auto node = process_wide<Memory>().allocations.extract(static_cast<char*>(pointer));
  if (!node) return reject(cudaErrorInvalidValue, "freeing what was not allocated");
  if (node.mapped().type == cudaMemoryTypeDevice) process_wide<Memory>().used_bytes -= node.mapped().bytes;
  munmap(pointer, node.mapped().bytes);
  return cudaSuccess;
}

/// What the host reads from a device that has no values: zeros, but for sampled tokens. Those are random, or
/// a group's completions would be the same, and the engine would compute them only once.
void invent_values(void* destination, size_t bytes) {
  if (bytes <= most_filled_bytes) std::memset(destination, 0, bytes);
  if (!take_has_sampled()) return;
  static std::minstd_rand generator;
  for (int64_t& token : std::span(static_cast<int64_t*>(destination), bytes / sizeof(int64_t)))
    token = 10 + generator() % 50;
}

Work copying(void* destination, const void* source, size_t bytes) {
  // A copy from pageable memory has read its source when the call returns.
  std::vector<char> staged;
  if (type_of(source) == cudaMemoryTypeUnregistered)
    staged.assign(static_cast<const char*>(source), static_cast<const char*>(source) + bytes);
  return [=, staged = std::move(staged)] {
    std::memmove(destination, staged.empty() ? source : staged.data(), bytes);
    return true;
  };
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = lock_state();
  *total = settings().memory_bytes;
  *free = settings().memory_bytes - process_wide<Memory>().used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const auto lock = lock_state();
  create_context();
  int64_t& used_bytes = process_wide<Memory>().used_bytes;
  if (used_bytes + static_cast<int64_t>(bytes) > settings().memory_bytes) {
    count(is_capturing() ? "failed_allocations_in_capture" : "failed_allocations");
    return set_error(cudaErrorMemoryAllocation);
  }
  if (const cudaError_t error = allocate(pointer, {bytes, cudaMemoryTypeDevice})) return error;
  used_bytes += bytes;
  count("allocations");
  count("allocated_bytes", bytes);
  count_most("peak_bytes", used_bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  count("frees");
  return release(pointer);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  count("pinned_allocations");
  return allocate(pointer, {bytes, cudaMemoryTypeHost});
}

cudaError_t cudaFreeHost(void* pointer) {
  return release(pointer);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {.type = type_of(pointer), .device = current_device()};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const cudaMemoryType to = type_of(destination);
  const bool to_host = to != cudaMemoryTypeDevice;
  const bool from_host = type_of(source) != cudaMemoryTypeDevice;
  if (to_host || from_host) {
    if (is_capturing()) return reject(cudaErrorStreamCaptureUnsupported, "a host copy during graph capture");
    count(to_host ? "bytes_to_host" : "bytes_to_device", bytes);
  }
  if (to_host && !settings().has_values) {
    try_to_reach(end_of(stream));  // Its only work is to note that the sampler has run.
    invent_values(destination, bytes);
  }
  const char* name = to_host ? "memcpy to host" : (from_host ? "memcpy to device" : "memcpy");
  const cudaError_t error = enqueue(stream, name, computes() ? copying(destination, source, bytes) : nullptr);
  // A copy to pageable memory has ended when the call returns. torch syncs after it, and that is counted.
  if (to == cudaMemoryTypeUnregistered) wait_until([end = end_of(stream)] { return try_to_reach(end); });
  return error;
}

cudaError_t cudaMemsetAsync(void* destination, int byte, size_t bytes, cudaStream_t stream) {
  const auto fill = [=] {
    std::memset(destination, byte, bytes);
    return true;
  };
  return enqueue(stream, "memset", computes() ? Work(fill) : nullptr);
}

}  // extern "C"
}  // namespace stand_in
