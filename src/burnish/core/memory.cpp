#include "burnish/core/memory.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <mutex>
#include <string>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace burnish {
namespace {

/// The least limit in the file `name` of a control group and of those above it.
int64_t group_limit(const std::filesystem::path& root, std::filesystem::path group, const char* name) {
  int64_t bytes = std::numeric_limits<int64_t>::max();
  for (;; group = group.parent_path()) {
    if (int64_t limit = 0; std::ifstream(root / group / name) >> limit) bytes = std::min(bytes, limit);
    if (group.empty()) return bytes;
  }
}

int64_t host_capacity() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::string group = line.substr(line.find('/') + 1);
    if (line.starts_with("0::")) bytes = std::min(bytes, group_limit("/sys/fs/cgroup", group, "memory.max"));
    if (line.find(":memory:") != std::string::npos) {
      bytes = std::min(bytes, group_limit("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
  }
  return bytes;
}

int64_t resident_bytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

/// The allocator's settings belong to the process, so its caches are counted together.
void count_host_caches([[maybe_unused]] int change) {
#ifdef __GLIBC__
  static std::mutex mutex;
  static int count = 0;
  const std::lock_guard lock(mutex);
  count += change;
  if (count > 0) {
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    return;
  }
  // glibc cannot report its settings, and stops adapting its thresholds once one is set. So these are the
  // environment's, or else the values that it adapts to in a process with large tensors.
  const auto restore = [](int setting, const char* variable, int64_t fallback) {
    const char* given = std::getenv(variable);
    const int64_t value = given != nullptr ? std::strtoll(given, nullptr, 0) : fallback;
    mallopt(setting, value > std::numeric_limits<int>::max() ? -1 : static_cast<int>(value));
  };
  restore(M_MMAP_MAX, "MALLOC_MMAP_MAX_", 65536);
  restore(M_MMAP_THRESHOLD, "MALLOC_MMAP_THRESHOLD_", 32 << 20);
  restore(M_TRIM_THRESHOLD, "MALLOC_TRIM_THRESHOLD_", 64 << 20);
  malloc_trim(0);
#endif
}

}  // namespace

bool is_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) || dynamic_cast<const std::bad_alloc*>(&error))
    return true;
  // The allocators of the CPU and of MPS have no exception type of their own.
  const std::string_view message = dynamic_cast<const c10::Error*>(&error) ? error.what() : "";
  return message.find("can't allocate memory") != std::string_view::npos ||
         message.find("out of memory") != std::string_view::npos;
}

int64_t memory_capacity(c10::Device device) {
  if (device.is_mps()) return static_cast<int64_t>(at::detail::getMPSHooks().getRecommendedMaxMemory());
  if (!device.is_cuda()) return host_capacity();
  at::globalContext().lazyInitDevice(at::kCUDA);
  return static_cast<int64_t>(at::accelerator::getMemoryInfo(device.index()).first) + memory_held(device);
}

int64_t memory_held(c10::Device device) {
  if (device.is_mps()) return static_cast<int64_t>(at::detail::getMPSHooks().getDriverAllocatedMemory());
  if (!device.is_cuda()) return resident_bytes();
  return at::accelerator::getDeviceStats(device.index()).reserved_bytes.front().current;
}

HostMemoryCache::HostMemoryCache() {
  count_host_caches(1);
}

HostMemoryCache::~HostMemoryCache() {
  count_host_caches(-1);
}

Tensor persistent_zeros(int64_t size, const at::TensorOptions& options) {
  constexpr size_t min_mapped_bytes = 1 << 20;
  const size_t bytes = size * options.dtype().itemsize();
  if (!options.device().is_cpu() || options.pinned_memory() || bytes < min_mapped_bytes)
    return at::zeros({size}, options);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  // Writing the pages now finds a lack of memory at the start, and not in the first step.
  return at::from_blob(
             data, {size}, [bytes](void* mapped) { munmap(mapped, bytes); }, options)
      .zero_();
}

}  // namespace burnish
