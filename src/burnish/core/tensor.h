#pragma once

#include <ATen/ATen.h>

#include <cstdint>
#include <vector>

namespace burnish {

/// An undefined Tensor stands for an optional argument that is absent.
using Tensor = at::Tensor;

/// Copies host values to `device`, as a vector, without waiting for the device.
template <typename T>
Tensor to_tensor(const std::vector<T>& values, at::Device device = at::kCPU) {
  const auto options = at::dtype<T>().pinned_memory(device.is_cuda());
  const Tensor host = at::empty({static_cast<int64_t>(values.size())}, options);
  std::copy(values.begin(), values.end(), host.data_ptr<T>());
  return host.to(device, host.scalar_type(), /*non_blocking=*/device.is_cuda());
}

/// Reads a tensor's values, in row-major order. It waits for the device.
template <typename T>
std::vector<T> to_vector(const Tensor& tensor) {
  const Tensor host = tensor.to(at::kCPU).to(c10::CppTypeToScalarType<T>::value).contiguous();
  return {host.const_data_ptr<T>(), host.const_data_ptr<T>() + host.numel()};
}

}  // namespace burnish
