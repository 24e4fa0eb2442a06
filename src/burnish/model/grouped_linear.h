#pragma once

#include "burnish/model/block.h"
#include "burnish/ops/grouped_matmul.h"

namespace burnish {

/// One projection of all the experts, with its LoRA adapter. Its outputs and their gradients have a row for
/// each pick. What it reads may instead have one for each token.
struct GroupedLinear {
  int64_t experts = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  Handle weight;  ///< [experts * outputs, inputs]
  Handle down;    ///< [experts * rank, inputs], or absent with no adapter.
  Handle up;      ///< [rank * experts, outputs]: the transpose of PEFT's, whose experts interleave.
  float scale = 1;
  BlockSizes sizes;  ///< Of one pick.

  Tensor forward(const BlockContext& context, const Tensor& input, const ops::ExpertGroups& groups) const;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient,
                        const ops::ExpertGroups& groups) const;
  void weight_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& input,
                       const ops::ExpertGroups& groups) const;

  bool trains(const Weights& weights) const {
    return weights.trains(weight) || weights.trains(down) || weights.trains(up);
  }
};

}  // namespace burnish
