#include "burnish/core/device.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace burnish {

c10::Device best_device() {
  if (at::hasCUDA()) return c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
  if (at::hasMPS()) return {at::kMPS, 0};
  return at::kCPU;
}

c10::Device device_named(const std::optional<std::string>& name) {
  return !name || (*name == "cuda" && at::hasCUDA()) ? best_device() : c10::Device(*name);
}

bool has_bfloat16(c10::Device device) {
  // This hook is the one that tells, without CUDA headers, whether the GPU is Ampere or later.
  if (device.is_cuda()) return at::detail::getCUDAHooks().supportsBFloat16RNNWithCuDNN();
#if defined(__x86_64__)
  return device.is_cpu() && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void synchronize(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return;
  c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
}

void synchronize_compute(c10::Device device) {
  if (!device.is_cuda()) return synchronize(device);
  c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).synchronize();
}

}  // namespace burnish
