#pragma once

#include "burnish/model/self_attention.h"

namespace burnish {

/// A decoder layer: attention, then an MLP, each behind a norm and added to the stream.
///
/// Nothing attends to what the last layer makes, so after its attention it keeps only the batch's output
/// rows.
class Layer final : public Block {
 public:
  Layer(const ModelConfig& config, int64_t layer, BlockBuilder builder);

  Hidden forward(const BlockContext& context, const Hidden& input, Record& record) const override;
  void recompute(const BlockContext& context, Record& record) const override;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const override;
  void weight_gradient(const BlockContext& context, const Record& record) const override;

 private:
  bool narrows(const Batch& batch) const { return is_last_ && batch.output_rows.defined(); }

  /// The forward pass up to the activation, which is as far as a record goes.
  void fill(const BlockContext& context, const Hidden& input, Record& record) const;

  /// The rows that go on after attention, and the gradient of taking them.
  Tensor kept_rows(const Batch& batch, const Tensor& tensor) const;
  Tensor kept_rows_backward(const Batch& batch, const Tensor& gradient) const;

  bool is_last_;
  ops::Activation activation_;
  Norm attention_norm_;
  Linear qkv_;
  SelfAttention attention_;
  Linear attention_output_;
  Norm mlp_norm_;
  Linear mlp_input_;
  Linear mlp_output_;
};

}  // namespace burnish
