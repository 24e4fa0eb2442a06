#include "burnish/train/optimizer.h"

#include <cmath>

#include "burnish/ops/adamw.h"

namespace burnish {
namespace {

ops::AdamBuffers adam_buffers(const BlockBuffers& block, Range range) {
  return {.master = range.of(block.master),
          .compute = block.compute.is_same(block.master) ? Tensor() : range.of(block.compute),
          .gradient = range.of(block.gradient),
          .first_moment = range.of(block.first_moment),
          .second_moment = range.of(block.second_moment)};
}

}  // namespace

void OptimizerOptions::visit(OptionVisitor& visit) {
  visit("adam_beta1", adam_beta1);
  visit("adam_beta2", adam_beta2);
  visit("adam_epsilon", adam_epsilon);
  visit("weight_decay", weight_decay);
  visit("max_grad_norm", max_grad_norm);
}

void OptimizerOptions::check() const {
  require_fraction("adam_beta1", adam_beta1);
  require_fraction("adam_beta2", adam_beta2);
  require_positive("adam_epsilon", adam_epsilon);
  require_at_least("weight_decay", weight_decay, 0);
}

Optimizer::Optimizer(Model& model, const OptimizerOptions& options, double learning_rate)
    : model_(model), options_(options), learning_rate_(learning_rate) {
  require(model.first_trained_block() < model.block_count(),
          "Every parameter of the model is frozen, so there is nothing to train.");
}

void Optimizer::reset() {
  steps_ = 0;
  model_.weights().zero_gradients();
  for (BlockBuffers& block : model_.weights().blocks()) {
    if (!block.gradient.defined()) continue;
    for (Tensor* moment : {&block.first_moment, &block.second_moment}) {
      *moment = moment->defined() ? moment->zero_() : at::zeros_like(block.gradient);
    }
  }
}

double Optimizer::gradient_norm(const Mesh& mesh) const {
  std::vector<Tensor> sums;
  for (const BlockBuffers& block : model_.weights().blocks()) {
    const bool counts = block.gradient.defined() && block.holding == Holding::own && mesh.copies.rank() == 0;
    if (counts) sums.push_back(ops::sum_of_squares(model_.resting_backend(), block.gradient));
  }
  const float own = sums.empty() ? 0 : at::stack(sums).sum().item<float>();
  return std::sqrt(mesh.world.all().reduce<float>({own}, "measuring the gradient", Reduction::sum).front());
}

double Optimizer::step(double factor, double loss, const Mesh& mesh) {
  const double norm = gradient_norm(mesh);
  model_.weights().has_gradients = false;
  if (!std::isfinite(norm) || !std::isfinite(loss)) {
    model_.weights().zero_gradients();
    return NAN;
  }
  const double most = options_.max_grad_norm;
  ops::AdamStep step{.learning_rate = factor * learning_rate_,
                     .beta1 = options_.adam_beta1,
                     .beta2 = options_.adam_beta2,
                     .epsilon = options_.adam_epsilon,
                     .gradient_scale = most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1,
                     .number = ++steps_};
  for (const BlockBuffers& block : model_.weights().blocks()) {
    if (!block.gradient.defined()) continue;

    const int64_t decayed = options_.weight_decay > 0 ? block.decayed : 0;
    for (const Range range : {Range{0, decayed}, Range{decayed, block.master.numel()}}) {
      step.weight_decay = range.end <= decayed ? options_.weight_decay : 0;
      if (range.size() > 0) ops::adamw(model_.resting_backend(), adam_buffers(block, range), step);
    }
  }
  return norm;
}

void Optimizer::carry(const Archive& archive, bool is_policy) {
  archive.value("updates", steps_);
  const Weights& weights = model_.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (!parameter.trainable) continue;
    archive["first_moment"].slice(parameter.name, weights.slice(parameter, &BlockBuffers::first_moment));
    archive["second_moment"].slice(parameter.name, weights.slice(parameter, &BlockBuffers::second_moment));
    if (!is_policy || parameter.role == Role::value_head)
      archive["weight"].slice(parameter.name, weights.slice(parameter));
  }
  if (archive.is_loading()) weights.refresh();
}

}  // namespace burnish
