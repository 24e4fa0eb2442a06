#pragma once

#include <type_traits>

#include "burnish/core/numbers.h"
#include "burnish/core/tensor.h"
#include "burnish/ops/cuda/device.h"

namespace burnish::ops::cuda {

/// Passes tensors to kernels on one device. Use it as `const Launcher on(x);` and then `on.launch(Some{.input
/// = on(x)}, grid);`.
class Launcher {
 public:
  /// Converts to a kernel's pointer argument, which is null for an undefined tensor. A kernel cannot check
  /// its arguments, so this throws on a wrong dtype, device or layout.
  struct Argument {
    const Tensor& tensor;
    at::Device device;
    bool may_have_strides = false;

    template <typename T>
    operator T*() const {
      if (!tensor.defined()) return nullptr;
      TORCH_CHECK(tensor.device() == device, "A kernel on ", device, " got a tensor on ", tensor.device());
      TORCH_CHECK(may_have_strides || tensor.is_contiguous(), "A kernel got a tensor that is not contiguous");
      using Element = std::remove_const_t<T>;
      using AtenElement =
          std::conditional_t<std::is_same_v<Element, Bfloat16>, at::BFloat16,
                             std::conditional_t<std::is_same_v<Element, Half>, at::Half, Element>>;
      return reinterpret_cast<T*>(tensor.data_ptr<AtenElement>());
    }
  };

  explicit Launcher(const Tensor& tensor) : device_(tensor.device()) {}

  Argument operator()(const Tensor& tensor) const { return {tensor, device_}; }

  /// For a kernel that is also given the strides.
  Argument strided(const Tensor& tensor) const { return {tensor, device_, true}; }

  void launch(const Kernel& kernel, Grid grid) const {
    if (grid.x * grid.y * grid.z > 0 && !device_.is_meta()) cuda::launch(device_, kernel, grid);
  }

 private:
  at::Device device_;
};

/// Dispatches on the tensor's dtype, by calling `body` with a float, a Bfloat16 or a Half.
template <typename Body>
void dispatch_dtype(const Tensor& tensor, Body body) {
  if (tensor.scalar_type() == at::kBFloat16) {
    body(Bfloat16());
  } else if (tensor.scalar_type() == at::kHalf) {
    body(Half());
  } else {
    body(float());
  }
}

inline Tensor empty_floats(at::IntArrayRef sizes, const Tensor& like) {
  return at::empty(sizes, like.options().dtype(at::kFloat));
}

/// Returns a grid with one block for each tile of each row.
inline Grid tiles_of(const Tensor& matrix) {
  return {matrix.size(0), divide_up(matrix.size(1), tile_size)};
}

/// The number of SMs in an H100. It is a constant, so that the order of a sum does not depend on the GPU.
inline constexpr int64_t multiprocessors = 132;

}  // namespace burnish::ops::cuda
