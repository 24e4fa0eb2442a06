#include "burnish/ops/backend.h"

#include "burnish/ops/dispatch.h"

namespace burnish::ops {

Backend choose_backend(c10::Device device, bool use_fused_kernels) {
  if (use_fused_kernels && device.is_cpu()) return Backend::cpu;
  if (!use_fused_kernels || !device.is_cuda()) return Backend::plain;
  require(cuda::available(),
          "This build of Burnish has no CUDA kernels for this GPU. They need a Turing GPU or a later one, "
          "and a build that finds an nvcc of the same major version as torch's CUDA. Install Burnish again "
          "with that nvcc on PATH, or set use_cpu. Or set use_fused_kernels (in PRIME, prm_use_fused_kernels "
          "too) to false to run the plain operators, which are much slower and need more memory.");
  return Backend::cuda;
}

}  // namespace burnish::ops
