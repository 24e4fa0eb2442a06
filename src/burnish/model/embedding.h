#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// The first block: tokens, and learned positions if there are any, to the residual stream.
class Embedding final : public Block {
 public:
  Embedding(const ModelConfig& config, BlockBuilder builder);

  Hidden forward(const BlockContext& context, const Hidden& input, Record& record) const override;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const override;
  void weight_gradient(const BlockContext& context, const Record& record) const override;

  Handle tokens() const { return tokens_; }

 private:
  Handle tokens_;
  Handle positions_;
  std::optional<int64_t> untrained_token_;
};

}  // namespace burnish
