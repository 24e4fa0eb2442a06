#pragma once

#include "burnish/model/linear.h"

namespace burnish {

/// One linear module with a DoRA adapter. As in PEFT, with x' the input after dropout and W' = W + scale *
/// BA,
///
///     y = magnitude / ‖W'‖ * W'x' + W(x - x') + bias
///
/// The norm is of each row, and takes no gradient. Outputs and their gradients are the module's own columns.
struct Dora {
  Range columns;
  Linear base;     ///< W, which is frozen.
  Linear adapted;  ///< W'. Neither has the bias or dropout.
  Handle bias;
  Handle magnitude;  ///< [1, outputs]
  float dropout = 0;
  int64_t dropout_site = 0;

  Tensor forward(const BlockContext& context, const Tensor& input, const Tensor& keys) const;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& keys) const;
  void weight_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& input,
                       const Tensor& keys) const;

  bool trains(const Weights& weights) const { return weights.trains(magnitude) || adapted.trains(weights); }
};

}  // namespace burnish
