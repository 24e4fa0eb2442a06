#pragma once

#include <type_traits>

#include "burnish/core/numbers.h"
#include "burnish/core/tensor.h"
#include "burnish/ops/cuda/device.h"

namespace burnish::ops::cuda {

/// Hands tensors to kernels on one device:
/// `const Launcher on(x);` then `on.launch(Some{.input = on(x)}, grid);`.
class Launcher {
 public:
  /// Becomes a kernel's pointer, null for an undefined tensor. A kernel cannot check what it is given, so a
  /// wrong dtype, device or layout throws here.
  struct Argument {
    const Tensor& tensor;
    at::Device device;

    template <typename T>
    operator T*() const {
      if (!tensor.defined()) return nullptr;
      TORCH_CHECK(tensor.device() == device, "A kernel on ", device, " got a tensor on ", tensor.device());
      TORCH_CHECK(tensor.is_contiguous(), "A kernel got a tensor that is not contiguous");
      using Element = std::remove_const_t<T>;
      using AtenElement = std::conditional_t<std::is_same_v<Element, Bfloat16>, at::BFloat16, Element>;
      return reinterpret_cast<T*>(tensor.data_ptr<AtenElement>());
    }
  };

  explicit Launcher(const Tensor& tensor) : device_(tensor.device()) {}

  Argument operator()(const Tensor& tensor) const { return {tensor, device_}; }

  void launch(const Kernel& kernel, Grid grid) const {
    if (grid.x * grid.y * grid.z > 0 && !device_.is_meta()) cuda::launch(device_, kernel, grid);
  }

 private:
  at::Device device_;
};

/// Calls `body` with a float or a Bfloat16, whichever the tensor holds.
template <typename Body>
void with_element_of(const Tensor& tensor, Body body) {
  if (tensor.scalar_type() == at::kBFloat16) {
    body(Bfloat16());
  } else {
    body(float());
  }
}

inline Tensor empty_floats(at::IntArrayRef sizes, const Tensor& beside) {
  return at::empty(sizes, beside.options().dtype(at::kFloat));
}

/// A block for each tile of each row.
inline Grid tiles_of(const Tensor& matrix) {
  return {matrix.size(0), divide_up(matrix.size(1), tile_size)};
}

/// An H100's. It is not asked of the device, so that the order of a sum does not depend on the GPU.
inline constexpr int64_t multiprocessors = 132;

}  // namespace burnish::ops::cuda
