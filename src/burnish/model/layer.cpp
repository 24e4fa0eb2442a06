#include "burnish/model/layer.h"

#include <c10/util/accumulate.h>

#include "burnish/ops/rows.h"

namespace burnish {
namespace {

/// Gives each name its width or, where a family has one module for them all, their sum.
std::vector<BlockBuilder::Module> layer_modules(const ModelConfig& config, int64_t layer,
                                                const std::vector<std::string>& names,
                                                const std::vector<int64_t>& widths) {
  std::vector<BlockBuilder::Module> modules(names.size());
  for (size_t index = 0; index < names.size(); ++index) {
    modules[index] = {config.names.in_layer(layer, names[index]),
                      names.size() == 1 ? c10::sum_integers(widths) : widths[index]};
  }
  return modules;
}

}  // namespace

Layer::Layer(const ModelConfig& config, int64_t layer, BlockBuilder builder)
    : is_last_(layer == config.layers - 1),
      activation_(config.activation),
      attention_(config, layer, builder) {
  const ModuleNames& names = config.names;
  const ops::Heads& heads = config.heads;
  const auto linear = [&](const std::vector<std::string>& modules, int64_t inputs,
                          const std::vector<int64_t>& outputs, bool bias) {
    return builder.linear(layer_modules(config, layer, modules, outputs), inputs, bias);
  };
  attention_norm_ = builder.norm(names.in_layer(layer, names.attention_norm), config.hidden);
  qkv_ = linear(names.qkv, config.hidden, {heads.query_width(), heads.key_width(), heads.key_width()},
                config.qkv_bias);
  attention_output_ =
      linear({names.attention_output}, heads.query_width(), {config.hidden}, config.attention_output_bias);
  mlp_norm_ = builder.norm(names.in_layer(layer, names.mlp_norm), config.hidden);
  mlp_input_ = linear(names.mlp_input, config.hidden,
                      std::vector<int64_t>(names.mlp_input.size(), config.intermediate), config.mlp_bias);
  mlp_output_ = linear({names.mlp_output}, config.intermediate, {config.hidden}, config.mlp_bias);
}

Tensor Layer::kept_rows(const Batch& batch, const Tensor& tensor) const {
  return narrows(batch) && tensor.defined() ? tensor.index_select(0, batch.output_rows) : tensor;
}

Tensor Layer::kept_rows_backward(const Batch& batch, const Tensor& gradient) const {
  if (!narrows(batch)) return gradient;
  const Tensor all =
      at::zeros({batch.tokens.size(0), gradient.size(1)}, gradient.options().dtype(at::kFloat));
  ops::add_rows(all, batch.output_rows, gradient.to(at::kFloat));
  return all.to(gradient.scalar_type());
}

void Layer::fill(const BlockContext& context, const Hidden& input, Record& record) const {
  const Batch& batch = context.batch;
  const ops::Normed start = attention_norm_.forward(context, input);
  record.input = start.sum;
  record.qkv = qkv_.forward(context, start.normed, batch.dropout_keys);
  attention_.forward(context, record);

  const Tensor keys = kept_rows(batch, batch.dropout_keys);
  const Tensor mixed = attention_output_.forward(context, kept_rows(batch, record.attended), keys);
  const ops::Normed middle = mlp_norm_.forward(context, {kept_rows(batch, start.sum), mixed});
  record.middle = middle.sum;
  record.mlp_input = mlp_input_.forward(context, middle.normed, keys);
}

Hidden Layer::forward(const BlockContext& context, const Hidden& input, Record& record) const {
  fill(context, input, record);
  const Tensor activated = ops::activate(context.backend, activation_, record.mlp_input);
  return {record.middle,
          mlp_output_.forward(context, activated, kept_rows(context.batch, context.batch.dropout_keys))};
}

void Layer::recompute(const BlockContext& context, Record& record) const {
  fill(context, {record.input}, record);
}

Tensor Layer::input_gradient(const BlockContext& context, const Tensor& gradient, Record& record) const {
  const Batch& batch = context.batch;
  const Tensor keys = kept_rows(batch, batch.dropout_keys);
  record.output_gradient = gradient.to(context.weights.dtype());
  record.mlp_input_gradient = ops::activate_backward(
      context.backend, activation_, mlp_output_.input_gradient(context, record.output_gradient, keys),
      record.mlp_input);
  const Tensor middle = mlp_norm_.backward(
      context, mlp_input_.input_gradient(context, record.mlp_input_gradient, keys), gradient, record.middle);

  record.middle_gradient = middle.to(context.weights.dtype());
  const Tensor attended = attention_output_.input_gradient(context, record.middle_gradient, keys);
  record.qkv_gradient = attention_.backward(context, kept_rows_backward(batch, attended), record);
  return attention_norm_.backward(context,
                                  qkv_.input_gradient(context, record.qkv_gradient, batch.dropout_keys),
                                  kept_rows_backward(batch, middle), record.input);
}

void Layer::weight_gradient(const BlockContext& context, const Record& record) const {
  const Batch& batch = context.batch;
  const Tensor keys = kept_rows(batch, batch.dropout_keys);
  if (mlp_output_.trains(context.weights)) {
    mlp_output_.weight_gradient(context, record.output_gradient,
                                ops::activate(context.backend, activation_, record.mlp_input), keys);
  }
  if (mlp_input_.trains(context.weights)) {
    mlp_input_.weight_gradient(context, record.mlp_input_gradient,
                               mlp_norm_.forward(context, {record.middle}).normed, keys);
  }
  attention_output_.weight_gradient(context, record.middle_gradient, kept_rows(batch, record.attended), keys);
  if (qkv_.trains(context.weights)) {
    qkv_.weight_gradient(context, record.qkv_gradient,
                         attention_norm_.forward(context, {record.input}).normed, batch.dropout_keys);
  }
}

}  // namespace burnish
