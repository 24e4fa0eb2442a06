#pragma once

#include <c10/core/Device.h>

namespace burnish::ops {

/// Which implementation of an operator runs. Every operator takes one, so each model chooses for itself.
///
/// These rules hold throughout ops/. The compute dtype is float32, bfloat16 or, except in the CPU kernels,
/// float16. Sums accumulate in float32. Tensors are contiguous unless a comment says otherwise, and may have
/// zero rows. No operator synchronises the host with the device, except the plain definitions of the grouped
/// products.
enum class Backend {
  plain,  ///< The reference implementation in ATen, which runs on any device.
  cpu,
  cuda,
};

/// Selects the device's fused kernels, or the plain definitions if `use_fused_kernels` is false or the device
/// type has no kernels. Throws for a GPU that this build has no kernels for.
Backend choose_backend(c10::Device device, bool use_fused_kernels);

}  // namespace burnish::ops
