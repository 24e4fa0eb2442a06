#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <exception>

#include "burnish/core/tensor.h"

namespace burnish {

/// Whether the exception is any device's out-of-memory error.
bool is_out_of_memory(const std::exception& error);

/// The most bytes that this process could hold on the device, within a container's limit.
int64_t memory_capacity(c10::Device device);

/// The bytes that this process holds on the device now, including its allocator's cache.
int64_t memory_held(c10::Device device);

/// While one exists, the host's allocator keeps freed memory for reuse. Otherwise each large tensor is mapped
/// afresh, and its page faults cost up to a quarter of a step on a CPU. The last one to go returns that
/// memory to the system.
class HostMemoryCache {
 public:
  HostMemoryCache();
  ~HostMemoryCache();
  HostMemoryCache(const HostMemoryCache&) = delete;
  HostMemoryCache& operator=(const HostMemoryCache&) = delete;
};

/// A zeroed vector for weights, gradients or optimizer state. A large one on the host is mapped apart from
/// the heap, so that the system gets it back as soon as it is freed.
Tensor persistent_zeros(int64_t size, const at::TensorOptions& options);

}  // namespace burnish
