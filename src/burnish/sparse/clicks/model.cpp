#include "burnish/sparse/clicks/model.h"

#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include "burnish/sparse/operators.h"

namespace burnish::sparse {
namespace {

/// Returns gather indices that pad every slot to the widest. Padding reads an extra zero column after the
/// last one.
Tensor padding_columns(const std::vector<int>& widths) {
  const auto [narrowest, widest] = std::minmax_element(widths.begin(), widths.end());
  if (*narrowest == *widest) return {};
  const int64_t past_all = c10::sum_integers(widths) + std::ssize(widths);
  std::vector<int64_t> columns;
  int64_t next = 0;
  for (const int width : widths) {
    for (int value = 0; value <= *widest; ++value) columns.push_back(value <= width ? next++ : past_all);
  }
  return to_tensor(columns);
}

}  // namespace

ClickModel::ClickModel(const ClickOptions& options, at::Device device)
    : options_(options), backend_(ops::choose_backend(device, options.table.use_fused_kernels)) {
  const TableOptions table = options.table_of_model();
  if (options.has_linear_part()) {
    layers_.push_back({"linear", options.numerics, 1});
    if (const Tensor columns = padding_columns(table.widths); columns.defined())
      padding_ = columns.to(device);
  }
  if (options.has_network()) {
    const int64_t inputs =
        c10::sum_integers(table.widths) + table.first_order * table.slots() + options.numerics;
    int64_t size = inputs;
    for (size_t i = 0; i < options.hidden_sizes.size(); ++i) {
      layers_.push_back({fmt::format("hidden.{}", i), size, options.hidden_sizes[i]});
      size = options.hidden_sizes[i];
    }
    const bool crosses = options.model == "dcnv2";
    for (int64_t i = 0; crosses && i < options.cross_layers; ++i) {
      layers_.push_back({fmt::format("cross.{}", i), inputs, inputs});
    }
    layers_.push_back({"output", size + (crosses ? inputs : 0), 1});
  }

  std::vector<float> weights;
  for (const Layer& layer : layers_) {
    // Use Glorot uniform initialisation. The linear term starts at 0, like the first-order weights.
    const double range =
        layer.name == "linear" ? 0 : std::sqrt(6 / static_cast<double>(layer.inputs + layer.outputs));
    const RandomKey stream = derive_key(table.optimizer_args().seed, max_slots + weights.size());
    for (int64_t i = 0; i < layer.outputs * layer.inputs; ++i) {
      weights.push_back(static_cast<float>(static_cast<int32_t>(derive_key(stream, i)) * 0x1p-31 * range));
    }
    weights.resize(weights.size() + layer.outputs);
  }
  weights_ = to_tensor(weights, device).requires_grad_();
  first_moment_ = at::zeros_like(weights_);
  second_moment_ = at::zeros_like(weights_);
}

NamedTensors ClickModel::parameters() const {
  std::vector<int64_t> sizes;
  for (const Layer& layer : layers_) sizes.insert(sizes.end(), {layer.outputs * layer.inputs, layer.outputs});
  const std::vector<Tensor> pieces = weights_.split_with_sizes(sizes);
  NamedTensors views;
  for (size_t i = 0; i < layers_.size(); ++i) {
    views[layers_[i].name + ".weight"] = pieces[2 * i].view({layers_[i].outputs, layers_[i].inputs});
    views[layers_[i].name + ".bias"] = pieces[2 * i + 1];
  }
  return views;
}

/// Reshapes the pooled output to [examples, slots, 1 + the largest width].
Tensor ClickModel::by_slot(const Tensor& pooled) const {
  const Tensor padded =
      padding_.defined() ? at::constant_pad_nd(pooled, {0, 1}).index_select(1, padding_) : pooled;
  const int64_t slots = options_.table.slots();
  return padded.view({padded.size(0), slots, padded.size(1) / slots});
}

Tensor ClickModel::logits(const Tensor& pooled, const Tensor& dense_features) const {
  const NamedTensors views = parameters();
  const auto apply = [&](const std::string& layer, const Tensor& input) {
    return at::linear(input, views.at(layer + ".weight"), views.at(layer + ".bias"));
  };
  // Counts and prices span orders of magnitude.
  const Tensor scaled = dense_features.abs().log1p().copysign(dense_features);
  Tensor logits = pooled.new_zeros({pooled.size(0), 1});

  if (options_.has_linear_part()) {
    const Tensor values = by_slot(pooled);
    const Tensor sums = values.sum(1);
    logits = apply("linear", scaled) + sums.narrow(1, 0, 1);
    if (options_.has_pairs()) {
      logits = logits + 0.5 * (sums.square() - values.square().sum(1)).slice(1, 1).sum(1, /*keepdim=*/true);
    }
  }
  if (options_.has_network()) {
    const Tensor input = options_.numerics > 0 ? at::cat({pooled, scaled}, 1) : pooled;
    Tensor features = input;
    for (size_t i = 0; i < options_.hidden_sizes.size(); ++i)
      features = apply(fmt::format("hidden.{}", i), features).relu_();
    if (options_.model == "dcnv2") {
      Tensor crossed = input;
      for (int64_t i = 0; i < options_.cross_layers; ++i) {
        crossed = at::addcmul(crossed, input, apply(fmt::format("cross.{}", i), crossed));
      }
      features = at::cat({features, crossed}, 1);
    }
    logits = logits + apply("output", features);
  }
  return logits.squeeze(1);
}

void ClickModel::update(const Tensor& gradient) {
  ops::adamw(
      backend_, {weights_.detach(), {}, gradient, {first_moment_}, {second_moment_}},
      {.learning_rate = options_.learning_rate, .weight_decay = options_.weight_decay, .number = ++updates_});
}

void ClickModel::serialize_weights(const Archive& archive) const {
  const c10::NoGradGuard no_gradients;
  for (const auto& [name, view] : parameters()) {
    if (view.numel() > 0) archive.buffer(name, view.detach());
  }
}

void ClickModel::serialize_optimizer(const Archive& archive) {
  archive.buffer("first_moment", first_moment_);
  archive.buffer("second_moment", second_moment_);
  archive.value("updates", updates_);
}

}  // namespace burnish::sparse
