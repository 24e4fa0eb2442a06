#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

enum class Activation {
  swiglu,     ///< [tokens, 2 * width], gate then up, to silu(gate) * up [tokens, width].
  gelu_tanh,  ///< [tokens, width] to [tokens, width].
};

/// All tensors are in the compute dtype.
Tensor activate(Backend backend, Activation activation, const Tensor& input);

/// The gradient of `input`, in a new tensor of its shape.
Tensor activate_backward(Backend backend, Activation activation, const Tensor& output_gradient,
                         const Tensor& input);

}  // namespace burnish::ops
