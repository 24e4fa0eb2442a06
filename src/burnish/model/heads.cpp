#include "burnish/model/heads.h"

#include "burnish/ops/matmul.h"

namespace burnish {

namespace {

struct HeadsRecord final : Record {
  Tensor residual;

  Tensor& input() override { return residual; }
};

}  // namespace

Heads::Heads(const ModelConfig& config, const ModelOptions& options, Handle embedding, BlockBuilder builder)
    : norm_(builder.norm(config.final_norm, config.hidden)) {
  if (options.head == "scores") {
    values_ = builder.table(score_head_name, Role::score_head, options.num_labels);
    return;
  }
  language_ = config.tied ? embedding : builder.table(language_head_name, Role::embedding, config.vocabulary);
  sizes_.base_flops = sizes_.forward_flops = 2 * config.vocabulary * config.hidden;
  if (builder.trains(language_)) sizes_.weight_gradient_flops = sizes_.forward_flops;
  if (options.head == "language_and_value") {
    values_ = builder.table(value_head_name, Role::value_head, 1);
    values_bias_ = builder.bias(value_head_name, 1);
  }
}

std::unique_ptr<Record> Heads::make_record() const {
  return std::make_unique<HeadsRecord>();
}

Hidden Heads::forward(const BlockContext& context, const Hidden& input, Record& record) const {
  const ops::NormOutput state = norm_.forward(context, input);
  record.input() = state.sum;
  return {.delta = state.normed};
}

Tensor Heads::input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const {
  return norm_.backward(context, gradient, {}, record.input());
}

Tensor Heads::logits(const BlockContext& context, const Tensor& state) const {
  const Tensor weight = context.weights.compute(language_);
  Tensor logits = at::empty({state.size(0), weight.size(0)}, state.options().dtype(at::kFloat));
  ops::linear(context.backend, state, weight, {}, logits);
  return logits;
}

// These heads are so narrow that float32 costs nothing.
Tensor Heads::values(const BlockContext& context, const Tensor& state) const {
  const Tensor values = at::mm(state.to(at::kFloat), context.weights.compute(values_).to(at::kFloat).t());
  return values_bias_ ? values + context.weights.compute(values_bias_) : values;
}

Tensor Heads::values_backward(const BlockContext& context, const Tensor& state,
                              const Tensor& gradient) const {
  if (const Tensor sum = context.weights.gradient(values_); sum.defined()) {
    ops::matmul(ops::Backend::plain, gradient.t(), state.to(at::kFloat), sum, ops::Write::add);
  }
  if (const Tensor sum = context.weights.gradient(values_bias_); sum.defined()) sum.add_(gradient.sum(0));
  return at::mm(gradient, context.weights.compute(values_).to(at::kFloat));
}

}  // namespace burnish
