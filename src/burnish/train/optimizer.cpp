#include "burnish/train/optimizer.h"

#include <cmath>

namespace burnish {
namespace {

using Moments = OptimizerState::Moments;

/// The parts of a block's buffers that `part` selects.
template <typename Part>
ops::AdamBuffers adam_buffers(const BlockBuffers& block, const Moments& moments, Part part) {
  return {.master = part(block.master),
          .compute = block.compute.is_same(block.master) ? Tensor() : part(block.compute),
          .gradient = part(block.gradient),
          .first_moment = part(moments.first),
          .second_moment = part(moments.second)};
}

Slice moment_slice(const Model& model, const OptimizerState& state, const Parameter& parameter,
                   Tensor Moments::*moment) {
  return model.weights().slice(parameter, state.blocks[model.weights().block_of(parameter)].*moment);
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

void OptimizerState::allocate(const Model& model) {
  blocks.resize(model.block_count());
  for (int64_t block = 0; block < model.block_count(); ++block) {
    const Tensor& gradient = model.weights().blocks()[block].gradient;
    if (!gradient.defined()) continue;
    for (Tensor* moment : {&blocks[block].first, &blocks[block].second}) {
      if (!moment->defined()) *moment = persistent_zeros(gradient.numel(), gradient.options());
      require(moment->numel() == gradient.numel(), "The optimizer's state is of another model.");
    }
  }
}

OptimizerState OptimizerState::moved(const Model& from, const Model& to, const Mesh& mesh) const {
  OptimizerState next{.updates = updates};
  if (updates == 0) return next;
  for (const Parameter& parameter : to.weights().parameters()) {
    if (!parameter.trainable) continue;
    const Parameter* earlier = from.weights().find(parameter.name);
    if (blocks.empty() || earlier == nullptr || !earlier->trainable ||
        earlier->shape() != parameter.shape()) {
      next.missed_updates[parameter.name] = updates;
      continue;
    }
    if (missed_updates.contains(parameter.name))
      next.missed_updates[parameter.name] = missed_updates.at(parameter.name);
    next.allocate(to);
    for (const auto moment : {&Moments::first, &Moments::second})
      moment_slice(to, next, parameter, moment).fill(mesh.whole(moment_slice(from, *this, *earlier, moment)));
  }
  return next;
}

Optimizer::Optimizer(Model& model, OptimizerState& state, const OptimizerOptions& options,
                     double learning_rate)
    : model_(model), state_(state), options_(options), learning_rate_(learning_rate) {
  require(model.first_trained_block() < model.block_count(),
          "Every parameter of the model is frozen, so there is nothing to train.");
}

void Optimizer::start() {
  model_.weights().zero_gradients();
  state_.allocate(model_);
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
  const Weights& weights = model_.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (parameter.trainable && state_.frozen.contains(parameter.name))
      weights.slice(parameter, &BlockBuffers::gradient).values.zero_();
  }
  const double norm = gradient_norm(mesh);
  weights.has_gradients = false;
  if (!std::isfinite(norm) || !std::isfinite(loss)) {
    weights.zero_gradients();
    return NAN;
  }
  const double most = options_.max_grad_norm;
  const ops::AdamStep step{.learning_rate = factor * learning_rate_,
                           .beta1 = options_.adam_beta1,
                           .beta2 = options_.adam_beta2,
                           .epsilon = options_.adam_epsilon,
                           .gradient_scale = most > 0 ? std::min(1.0, most / (norm + 1e-6)) : 1,
                           .number = ++state_.updates};
  if (state_.frozen.empty() && state_.missed_updates.empty()) {
    update_blocks(step);
  } else {
    update_parameters(step);
  }
  return norm;
}

void Optimizer::update_blocks(ops::AdamStep step) const {
  for (int64_t index = 0; index < model_.block_count(); ++index) {
    const BlockBuffers& block = model_.weights().blocks()[index];
    if (!block.gradient.defined()) continue;
    const int64_t decayed = options_.weight_decay > 0 ? block.decayed : 0;
    for (const Range range : {Range{0, decayed}, Range{decayed, block.master.numel()}}) {
      if (range.size() == 0) continue;
      step.weight_decay = range.end <= decayed ? options_.weight_decay : 0;
      const auto part = [&](const Tensor& buffer) { return range.of(buffer); };
      ops::adamw(model_.resting_backend(), adam_buffers(block, state_.blocks[index], part), step);
    }
  }
}

void Optimizer::update_parameters(ops::AdamStep step) {
  const Weights& weights = model_.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (!parameter.trainable) continue;
    int64_t& missed = state_.missed_updates[parameter.name];
    if (state_.frozen.contains(parameter.name)) {
      ++missed;
      continue;
    }
    if (weights.slice(parameter).values.numel() == 0) continue;
    step.number = state_.updates - missed;
    step.weight_decay = parameter.columns > 0 ? options_.weight_decay : 0;
    const int64_t block = weights.block_of(parameter);
    const auto part = [&](const Tensor& buffer) { return weights.slice(parameter, buffer).values; };
    ops::adamw(model_.resting_backend(), adam_buffers(weights.blocks()[block], state_.blocks[block], part),
               step);
  }
  std::erase_if(state_.missed_updates, [](const auto& named) { return named.second == 0; });
}

void Optimizer::carry(const Archive& archive, bool is_policy) {
  archive.value("updates", state_.updates);
  if (archive.is_loading()) state_.missed_updates.clear();
  if (archive.has("missed_updates") || !state_.missed_updates.empty())
    archive.value("missed_updates", state_.missed_updates);
  const Weights& weights = model_.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (!parameter.trainable) continue;
    archive["first_moment"].slice(parameter.name, moment_slice(model_, state_, parameter, &Moments::first));
    archive["second_moment"].slice(parameter.name, moment_slice(model_, state_, parameter, &Moments::second));
  }
  carry_weights(archive, is_policy);
}

void Optimizer::carry_weights(const Archive& archive, bool is_policy) const {
  const Weights& weights = model_.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (parameter.trainable && (!is_policy || parameter.role == Role::value_head))
      archive["weight"].slice(parameter.name, weights.slice(parameter));
  }
  if (archive.is_loading()) weights.refresh();
}

}  // namespace burnish
