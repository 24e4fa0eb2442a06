#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// The last block: the final norm, and the heads that read it. Its `forward` gives the normed state
/// [outputs, hidden] as the delta, and its `input_gradient` takes that state's gradient in the compute dtype.
/// What is read from the state depends on the task, so a program's readout applies the heads.
class Heads final : public Block {
 public:
  Heads(const ModelConfig& config, const ModelOptions& options, Handle embedding, BlockBuilder builder);

  Hidden forward(const BlockContext& context, const Hidden& input, Record& record) const override;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const override;
  void weight_gradient(const BlockContext& /*context*/, const Record& /*record*/) const override {}

  /// [vocabulary, hidden], unless the model is a classifier.
  Handle language() const { return language_; }

  /// Whether there is a classifier's head or a value head.
  bool has_values() const { return static_cast<bool>(values_); }

  /// [outputs, vocabulary] float32
  Tensor logits(const BlockContext& context, const Tensor& state) const;

  /// [outputs, labels] float32
  Tensor values(const BlockContext& context, const Tensor& state) const;

  /// Adds the head's own gradients, and returns the state's in float32.
  Tensor values_backward(const BlockContext& context, const Tensor& state, const Tensor& gradient) const;

 private:
  Norm norm_;
  Handle language_;
  Handle values_;
  Handle values_bias_;
};

}  // namespace burnish
