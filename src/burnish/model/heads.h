#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// The last block: the final norm and the output heads. `forward` returns the normed hidden state [outputs,
/// hidden] as the delta, and `input_gradient` takes its gradient in the compute dtype. Which heads are needed
/// depends on the task, so the program's `Readout` applies them.
class Heads final : public Block {
 public:
  Heads(const ModelConfig& config, const ModelOptions& options, Handle embedding, BlockBuilder builder);

  std::unique_ptr<Record> make_record() const override;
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

  /// Adds the head's weight gradients, and returns the hidden state's gradient in float32.
  Tensor values_backward(const BlockContext& context, const Tensor& state, const Tensor& gradient) const;

 private:
  Norm norm_;
  Handle language_;
  Handle values_;
  Handle values_bias_;
};

}  // namespace burnish
