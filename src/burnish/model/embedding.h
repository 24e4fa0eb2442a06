#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// The first block. It embeds tokens, and positions if the model learns those.
class Embedding final : public Block {
 public:
  Embedding(const ModelConfig& config, BlockBuilder builder);

  std::unique_ptr<Record> make_record() const override;
  Hidden forward(const BlockContext& context, const Hidden& input, Record& record) const override;
  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const override;
  void weight_gradient(const BlockContext& context, const Record& saved) const override;

  Handle tokens() const { return tokens_; }

 private:
  Handle tokens_;
  Handle positions_;
  std::optional<int64_t> padding_idx_;
  float scale_;
};

}  // namespace burnish
