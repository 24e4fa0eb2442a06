#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

enum class Activation {
  swiglu,     ///< Maps [tokens, 2 * width], gate then up, to silu(gate) * up [tokens, width].
  geglu,      ///< The same, with the tanh form of GELU in place of SiLU.
  gelu_tanh,  ///< Maps [tokens, width] to [tokens, width].
};

constexpr bool is_gated(Activation activation) {
  return activation != Activation::gelu_tanh;
}

/// Applies the MLP's activation function. All tensors are in the compute dtype.
Tensor activate(Backend backend, Activation activation, const Tensor& input);

/// Returns the gradient with respect to `input`, in a new tensor of the same shape. In the same pass it
/// writes the activation's output to the optional `output`, which may be `output_gradient` itself.
Tensor activate_backward(Backend backend, Activation activation, const Tensor& output_gradient,
                         const Tensor& input, const Tensor& output = {});

}  // namespace burnish::ops
