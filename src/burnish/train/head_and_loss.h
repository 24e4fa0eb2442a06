#pragma once

#include "burnish/model/model.h"
#include "burnish/ops/head.h"
#include "burnish/train/loss.h"

namespace burnish {

/// Applies the heads and a loss to one micro-batch's final hidden state.
class HeadAndLoss {
 public:
  /// `targets` [outputs] are the tokens to score. Without them the language head is skipped.
  HeadAndLoss(const Model& model, const Batch& batch, const Tensor& hidden, const Tensor& targets,
              const Loss& loss, const LossChunk& chunk, int64_t chunk_tokens);

  struct Result {
    TokenOutputs outputs;
    Tensor loss;  ///< Absent if the loss has no function.
    Tensor hidden_gradient;
  };

  Result forward() const;

  /// Also adds the heads' weight gradients, and returns the hidden state's gradient.
  Result forward_backward() const;

 private:
  TokenOutputs outputs() const;
  Tensor values() const;

  const Loss& loss_;
  const LossChunk& chunk_;
  const Heads& heads_;
  BlockContext context_;
  ops::HeadInputs inputs_;
};

}  // namespace burnish
