#include "burnish/model/embedding.h"

#include "burnish/ops/rows.h"

namespace burnish {

Embedding::Embedding(const ModelConfig& config, BlockBuilder builder)
    : tokens_(builder.table(config.names.tokens, Role::vocabulary, config.vocabulary)),
      untrained_token_(config.untrained_token) {
  if (config.learned_positions > 0) {
    positions_ = builder.table(config.names.positions, Role::matrix, config.learned_positions);
  }
}

Hidden Embedding::forward(const BlockContext& context, const Hidden& /*input*/, Record& /*record*/) const {
  const Batch& batch = context.batch;
  return {
      .residual = context.weights.compute(tokens_).index_select(0, batch.tokens).to(at::kFloat),
      .delta = positions_ ? context.weights.compute(positions_).index_select(0, batch.positions) : Tensor()};
}

Tensor Embedding::input_gradient(const BlockContext& /*context*/, const Tensor& gradient,
                                 Record& record) const {
  record.output_gradient = gradient;
  return {};
}

void Embedding::weight_gradient(const BlockContext& context, const Record& record) const {
  const Batch& batch = context.batch;
  if (const Tensor sum = context.weights.gradient(positions_); sum.defined()) {
    ops::add_rows(sum, batch.positions, record.output_gradient);
  }
  if (const Tensor sum = context.weights.gradient(tokens_); sum.defined()) {
    Tensor gradient = record.output_gradient;
    if (untrained_token_)
      gradient = gradient.masked_fill((batch.tokens == *untrained_token_).unsqueeze(1), 0);
    ops::add_rows(sum, batch.tokens, gradient);
  }
}

}  // namespace burnish
