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
    : is_classifier_(options.head == "scores"),
      norm_(builder.norm(config.final_norm, config.hidden)),
      logit_scale_(config.logit_scale),
      logit_cap_(config.logit_cap) {
  if (is_classifier_) {
    values_ = builder.table(score_head_name, Role::score_head, options.num_labels);
    return;
  }
  language_ = config.tied ? embedding : builder.table(language_head_name, Role::embedding, config.vocabulary);
  sizes_.base_flops = sizes_.forward_flops = 2 * config.vocabulary * config.hidden;
  if (builder.trains(language_)) sizes_.weight_gradient_flops = sizes_.forward_flops;
  add_value_head(options, builder);
}

Heads::Heads(std::shared_ptr<const Module> module, const ModuleSpec& spec, const ModelOptions& options,
             const Weights& weights, BlockBuilder builder)
    : module_(std::move(module)), is_classifier_(options.head == "scores") {
  if (is_classifier_) return;
  if (const Parameter* weight = weights.find(spec.head_weight)) language_ = weight->stack;
  if (const Parameter* bias = weights.find(spec.head_bias)) language_bias_ = bias->stack;
  sizes_.base_flops = sizes_.forward_flops = 2 * spec.vocabulary * spec.hidden;
  if (builder.trains(language_)) sizes_.weight_gradient_flops = sizes_.forward_flops;
  add_value_head(options, builder);
}

void Heads::add_value_head(const ModelOptions& options, BlockBuilder& builder) {
  if (options.head != "language_and_value") return;
  values_ = builder.table(value_head_name, Role::value_head, 1);
  values_bias_ = builder.bias(value_head_name, 1);
}

std::unique_ptr<Record> Heads::make_record() const {
  return std::make_unique<HeadsRecord>();
}

Hidden Heads::forward(const BlockContext& context, const Hidden& input, Record& record) const {
  if (module_) return input;
  const ops::NormOutput state = norm_.forward(context, input);
  record.input() = state.sum;
  return {.delta = state.normed};
}

Tensor Heads::input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const {
  return module_ ? gradient : norm_.backward(context, gradient, {}, record.input());
}

ops::HeadInputs Heads::language(const BlockContext& context, const Tensor& state) const {
  if (!applies_language_head()) return {.hidden = state};
  return {.hidden = state,
          .weight = context.weights.compute(language_),
          .bias = context.weights.compute(language_bias_),
          .scale = module_ ? module_->traits.logit_scale : logit_scale_,
          .cap = module_ ? module_->traits.logit_cap : logit_cap_};
}

ops::HeadBackward Heads::language_backward(const BlockContext& context, const ops::HeadInputs& inputs,
                                           const ops::ChunkGradients& gradients) const {
  if (!applies_language_head()) return ops::head_backward(context.backend, inputs, gradients, {});
  return ops::head_backward(context.backend, inputs, gradients, context.weights.gradient(language_),
                            context.weights.gradient(language_bias_));
}

Tensor Heads::logits(const BlockContext& context, const Tensor& state) const {
  const ops::HeadInputs inputs = language(context, state);
  Tensor logits = state.new_empty({state.size(0), inputs.vocabulary()}, at::kFloat);
  ops::head_logits(context.backend, inputs, state, logits);
  return logits;
}

// These heads are so narrow that float32 costs nothing.
Tensor Heads::values(const BlockContext& context, const Tensor& state) const {
  if (!values_) return state.to(at::kFloat);
  const Tensor values = at::mm(state.to(at::kFloat), context.weights.compute(values_).to(at::kFloat).t());
  return values_bias_ ? values + context.weights.compute(values_bias_) : values;
}

Tensor Heads::values_backward(const BlockContext& context, const Tensor& state,
                              const Tensor& gradient) const {
  if (!values_) return gradient;
  if (const Tensor sum = context.weights.gradient(values_); sum.defined()) {
    ops::matmul(ops::Backend::plain, gradient.t(), state.to(at::kFloat), sum, ops::Write::add);
  }
  if (const Tensor sum = context.weights.gradient(values_bias_); sum.defined()) sum.add_(gradient.sum(0));
  return at::mm(gradient, context.weights.compute(values_).to(at::kFloat));
}

}  // namespace burnish
