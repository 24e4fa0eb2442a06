#include "burnish/model/embedding.h"

#include "burnish/ops/rows.h"

namespace burnish {

namespace {

/// The embedding's input is the batch's tokens, so its forward pass saves nothing.
struct EmbeddingRecord final : Record {
  Tensor no_input;
  Tensor output_gradient;

  Tensor& input() override { return no_input; }
};

}  // namespace

Embedding::Embedding(const ModelConfig& config, BlockBuilder builder)
    : tokens_(builder.table(config.embedding_module(), Role::embedding, config.vocabulary)),
      padding_idx_(config.padding_idx),
      scale_(config.embedding_scale) {
  if (config.rounds_embedding_scale && builder.compute_bytes() < float_bytes) scale_ = c10::BFloat16(scale_);
  if (config.learned_positions > 0) {
    positions_ = builder.table(config.base_model_prefix + config.position_embedding, Role::matrix,
                               config.learned_positions);
  }
}

std::unique_ptr<Record> Embedding::make_record() const {
  return std::make_unique<EmbeddingRecord>();
}

Hidden Embedding::forward(const BlockContext& context, const Hidden& /*input*/, Record& /*record*/) const {
  const Batch& batch = context.batch;
  const Tensor embedded = context.weights.compute(tokens_).index_select(0, batch.tokens).to(at::kFloat);
  return {
      .residual = scale_ == 1 ? embedded : embedded.mul_(scale_),
      .delta = positions_ ? context.weights.compute(positions_).index_select(0, batch.positions) : Tensor()};
}

Tensor Embedding::input_gradient(const BlockContext& /*context*/, const Tensor& gradient,
                                 Record& record) const {
  static_cast<EmbeddingRecord&>(record).output_gradient = gradient;
  return {};
}

void Embedding::weight_gradient(const BlockContext& context, const Record& saved) const {
  const auto& record = static_cast<const EmbeddingRecord&>(saved);
  const Batch& batch = context.batch;
  if (const Tensor sum = context.weights.gradient(positions_); sum.defined()) {
    ops::add_rows(sum, batch.positions, record.output_gradient);
  }
  if (const Tensor sum = context.weights.gradient(tokens_); sum.defined()) {
    Tensor gradient = scale_ == 1 ? record.output_gradient : record.output_gradient * scale_;
    if (padding_idx_) gradient = gradient.masked_fill((batch.tokens == *padding_idx_).unsqueeze(1), 0);
    ops::add_rows(sum, batch.tokens, gradient);
  }
}

}  // namespace burnish
