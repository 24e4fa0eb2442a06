#pragma once

#include "burnish/model/builder.h"
#include "burnish/model/module.h"
#include "burnish/ops/head.h"

namespace burnish {

/// The last block: the final norm and the output heads. `forward` returns the normed hidden state [outputs,
/// hidden] as the delta, and `input_gradient` takes its gradient in the compute dtype. Which heads are needed
/// depends on the task, so the program's `Readout` applies them.
class Heads final : public Block {
 public:
  Heads(const ModelConfig& config, const ModelOptions& options, Handle embedding, BlockBuilder builder);

  /// A module applies its own final norm and a classifier's head, and its language head unless that is fused.
  Heads(std::shared_ptr<const Module> module, const ModuleSpec& spec, const ModelOptions& options,
        const Weights& weights, BlockBuilder builder);

  std::unique_ptr<Record> make_record() const override;
  Hidden forward(const BlockContext& context, const Hidden& input, Record& record) const override;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const override;
  void weight_gradient(const BlockContext& /*context*/, const Record& /*record*/) const override {}

  bool is_classifier() const { return is_classifier_; }

  /// Whether there is a classifier's head or a value head.
  bool has_values() const { return is_classifier_ || values_; }

  /// The language head over a final state, with no targets yet.
  ops::HeadInputs language(const BlockContext& context, const Tensor& state) const;

  /// Runs `ops::head_backward`, and adds to the gradients of the language head's own weights.
  ops::HeadBackward language_backward(const BlockContext& context, const ops::HeadInputs& inputs,
                                      const ops::ChunkGradients& gradients) const;

  /// [outputs, vocabulary] float32
  Tensor logits(const BlockContext& context, const Tensor& state) const;

  /// [outputs, labels] float32
  Tensor values(const BlockContext& context, const Tensor& state) const;

  /// Adds the head's weight gradients, and returns the hidden state's gradient in float32.
  Tensor values_backward(const BlockContext& context, const Tensor& state, const Tensor& gradient) const;

 private:
  void add_value_head(const ModelOptions& options, BlockBuilder& builder);
  bool applies_language_head() const { return !module_ || module_->traits.has_fused_head; }

  std::shared_ptr<const Module> module_;
  bool is_classifier_;
  Norm norm_;
  float logit_scale_ = 1;
  float logit_cap_ = 0;
  Handle language_;
  Handle language_bias_;
  Handle values_;
  Handle values_bias_;
};

}  // namespace burnish
