#include "burnish/ops/backend.h"

#include "burnish/ops/dispatch.h"

namespace burnish::ops {

Backend choose_backend(c10::Device device, bool use_fused_kernels) {
  if (use_fused_kernels && device.is_cpu()) return Backend::cpu;
  if (use_fused_kernels && device.is_cuda() && cuda::available()) return Backend::cuda;
  return Backend::plain;
}

}  // namespace burnish::ops
