#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <exception>

namespace burnish {

/// What a run holds throughout, by purpose.
struct StateBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;

  int64_t total() const { return weights + gradients + optimizer; }

  /// Says that these leave no room to compute in `available` bytes, and what would help.
  [[noreturn]] void refuse(int64_t available) const;
};

/// Whether an allocator, of any device, threw this for want of memory.
bool is_out_of_memory(const std::exception& error);

/// The most bytes that this process could hold on the device, within a container's limit.
int64_t memory_capacity(c10::Device device);

/// The bytes that this process holds on the device now, freed ones that its allocator keeps included.
int64_t memory_held(c10::Device device);

/// Has the host's allocator keep what is freed, for the rest of the process. Otherwise each large tensor is
/// mapped afresh, and its page faults cost up to a quarter of a step on a CPU.
void keep_freed_host_memory();

}  // namespace burnish
