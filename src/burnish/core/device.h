#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <string>

namespace burnish {

/// The current CUDA device if there is one, else MPS, else the CPU.
c10::Device best_device();

/// The best device if there is no name, and the current GPU for a bare `cuda`.
c10::Device device_named(const std::optional<std::string>& name);

/// Whether the hardware multiplies bfloat16 faster than float32.
bool has_bfloat16(c10::Device device);

/// Waits for all work queued on the device.
void synchronize(c10::Device device);

/// Waits for the current stream only. Transfers on other streams may be waiting for another rank.
void synchronize_compute(c10::Device device);

}  // namespace burnish
