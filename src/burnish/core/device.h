#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace burnish {

/// CUDA if there is one, else MPS, else the CPU.
c10::Device best_device();

/// Whether the hardware multiplies bfloat16 faster than float32.
bool has_bfloat16(c10::Device device);

/// Waits for all work queued on the device.
void synchronize(c10::Device device);

}  // namespace burnish
