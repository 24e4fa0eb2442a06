#pragma once

#include <c10/core/Device.h>

namespace burnish::ops {

/// Which implementation of an operator runs. Every operator takes one, so each model chooses for itself.
///
/// Throughout ops/, the compute dtype is float32 or bfloat16, sums are formed in float32, tensors are
/// contiguous unless said otherwise, any number of rows (zero too) is allowed, and no operator reads a
/// device's values on the host.
enum class Backend {
  plain,  ///< The definition in ATen, for any device.
  cpu,
  cuda,
};

/// The device's fused kernels if they are wanted and were built, else the plain definitions.
Backend choose_backend(c10::Device device, bool use_fused_kernels);

}  // namespace burnish::ops
