#include "burnish/ops/cpu/launch.h"

#include <ATen/Version.h>

#include <span>

#include "burnish/core/device.h"
#include "burnish/core/error.h"

namespace burnish::ops::cpu {
namespace {

const Kernels& choose_kernels() {
#if defined(__x86_64__)
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return has_bfloat16(at::kCPU) ? avx512_bfloat16_kernels : avx512_kernels;
  if (capability == "AVX2") return avx2_kernels;
#endif
  return portable_kernels;
}

struct alignas(64) CacheLine {
  float values[cache_line_words];
};

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

void* address_of(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  if (!tensor.is_cpu()) fail("A CPU kernel was given a tensor on {}.", tensor.device().str());
  return tensor.data_ptr();
}

void require_within(std::string_view name, const Tensor& indices, int64_t limit) {
  for (const int64_t index : std::span(pointer<int64_t>(indices), indices.numel())) {
    require(index >= 0 && index < limit, "{} must be from 0 to {}, but is {}.", name, limit - 1, index);
  }
}

void* scratch(int64_t count) {
  thread_local std::vector<CacheLine> lines;
  const auto needed = static_cast<size_t>(divide_up(count * sizeof(float), sizeof(CacheLine)));
  if (lines.size() < needed) lines = std::vector<CacheLine>(needed);
  return lines.data();
}

}  // namespace burnish::ops::cpu
