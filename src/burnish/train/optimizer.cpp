#include "burnish/train/optimizer.h"

#include <cmath>

#include "burnish/core/numbers.h"

namespace burnish {
namespace {

double gradient_norm(const Model& model, const Mesh& mesh) {
  std::vector<Tensor> sums;
  for (const BlockBuffers& block : model.weights().blocks()) {
    // Copies of a gradient on other ranks must be counted once.
    const bool counts =
        block.gradient.defined() && block.ownership == Ownership::owner && mesh.replicate_group.rank() == 0;
    if (counts) sums.push_back(ops::sum_of_squares(model.optimizer_backend(), block.gradient));
  }
  const float local = sums.empty() ? 0 : at::stack(sums).sum().item<float>();
  return std::sqrt(mesh.world.all().reduce<float>({local}, "measuring the gradient", Reduction::sum).front());
}

}  // namespace

void OptimizerOptions::check() const {
  require_fraction("adam_beta1", adam_beta1);
  require_fraction("adam_beta2", adam_beta2);
  require_positive("adam_epsilon", adam_epsilon);
  require_at_least("weight_decay", weight_decay, 0);
}

int64_t AdamW::state_bytes(const Model& model) {
  int64_t parameters = 0;
  for (const BlockBuffers& block : model.weights().blocks())
    parameters += block.gradient.defined() ? block.gradient.numel() : 0;
  return parameters * state_bytes_per_parameter;
}

int64_t AdamW::allocated_bytes(at::Device device) const {
  int64_t bytes = 0;
  for (const Moments& moments : moments_) {
    for (const Tensor& moment : {moments.first, moments.second}) {
      if (moment.defined() && moment.device() == device) bytes += static_cast<int64_t>(moment.nbytes());
    }
  }
  return bytes;
}

void AdamW::allocate(const Model& model) {
  moments_.resize(model.block_count());
  for (int64_t block = 0; block < model.block_count(); ++block) {
    const Tensor& gradient = model.weights().blocks()[block].gradient;
    if (!gradient.defined()) continue;
    for (Tensor* moment : {&moments_[block].first, &moments_[block].second}) {
      if (!moment->defined()) *moment = persistent_zeros(gradient.numel(), gradient.options());
      require(moment->numel() == gradient.numel(), "The optimizer's state belongs to another model.");
    }
  }
}

double AdamW::step(const Model& model, const OptimizerOptions& options, double learning_rate, double loss,
                   const Mesh& mesh) {
  const Weights& weights = model.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (parameter.trainable && frozen_.contains(parameter.name))
      weights.slice(parameter, &BlockBuffers::gradient).values.zero_();
  }
  const double norm = gradient_norm(model, mesh);
  weights.has_gradients = false;
  if (!std::isfinite(norm) || !std::isfinite(loss)) {
    weights.zero_gradients();
    return NAN;
  }
  const double max_norm = options.max_grad_norm;
  const ops::AdamStep step{.learning_rate = learning_rate,
                           .beta1 = options.adam_beta1,
                           .beta2 = options.adam_beta2,
                           .epsilon = options.adam_epsilon,
                           .gradient_scale = max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1,
                           .number = ++updates_};
  if (frozen_.empty() && missed_updates_.empty()) {
    update_blocks(model, options.weight_decay, step);
  } else {
    update_parameters(model, options.weight_decay, step);
  }
  return norm;
}

/// Updates the part of a block's buffers that `select` gives.
void AdamW::update(const Model& model, int64_t block, const std::function<Tensor(const Tensor&)>& select,
                   const ops::AdamStep& step) const {
  const BlockBuffers& buffers = model.weights().blocks()[block];
  ops::adamw(model.optimizer_backend(),
             {.master = select(buffers.master),
              .compute = buffers.compute.is_same(buffers.master) ? Tensor() : select(buffers.compute),
              .gradient = select(buffers.gradient),
              .first_moment = select(moments_[block].first),
              .second_moment = select(moments_[block].second)},
             step);
}

void AdamW::update_blocks(const Model& model, double weight_decay, ops::AdamStep step) const {
  for (int64_t block = 0; block < model.block_count(); ++block) {
    const BlockBuffers& buffers = model.weights().blocks()[block];
    if (!buffers.gradient.defined()) continue;
    const int64_t decayed = weight_decay > 0 ? buffers.decayed : 0;
    for (const Range range : {Range{0, decayed}, Range{decayed, buffers.master.numel()}}) {
      if (range.size() == 0) continue;
      step.weight_decay = range.end <= decayed ? weight_decay : 0;
      update(
          model, block, [&](const Tensor& buffer) { return range.of(buffer); }, step);
    }
  }
}

void AdamW::update_parameters(const Model& model, double weight_decay, ops::AdamStep step) {
  const Weights& weights = model.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (!parameter.trainable) continue;
    int64_t& missed = missed_updates_[parameter.name];
    if (frozen_.contains(parameter.name)) {
      ++missed;
      continue;
    }
    if (weights.slice(parameter).values.numel() == 0) continue;
    step.number = updates_ - missed;
    step.weight_decay = parameter.columns > 0 ? weight_decay : 0;
    update(
        model, weights.block_of(parameter),
        [&](const Tensor& buffer) { return weights.slice(parameter, buffer).values; }, step);
  }
  std::erase_if(missed_updates_, [](const auto& named) { return named.second == 0; });
}

Slice AdamW::moment_slice(const Model& model, const Parameter& parameter, Tensor Moments::*moment) const {
  return model.weights().slice(parameter, moments_[model.weights().block_of(parameter)].*moment);
}

void AdamW::transfer(const Model& from, const Model& to, const Mesh& mesh) {
  AdamW next;
  next.updates_ = updates_;
  for (const Parameter& parameter : to.weights().parameters()) {
    if (updates_ == 0 || !parameter.trainable) continue;
    const Parameter* earlier = from.weights().find(parameter.name);
    if (moments_.empty() || earlier == nullptr || !earlier->trainable ||
        earlier->shape() != parameter.shape()) {
      next.missed_updates_[parameter.name] = updates_;
      continue;
    }
    if (missed_updates_.contains(parameter.name))
      next.missed_updates_[parameter.name] = missed_updates_.at(parameter.name);
    next.allocate(to);
    for (const auto moment : {&Moments::first, &Moments::second}) {
      next.moment_slice(to, parameter, moment).fill(mesh.gather(moment_slice(from, *earlier, moment)));
    }
  }
  *this = std::move(next);
}

void AdamW::serialize(const Archive& archive, const Model& model) {
  archive.value("updates", updates_);
  if (archive.is_loading()) missed_updates_.clear();
  if (archive.has("missed_updates") || !missed_updates_.empty())
    archive.value("missed_updates", missed_updates_);
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.trainable) continue;
    archive["first_moment"].slice(parameter.name, moment_slice(model, parameter, &Moments::first));
    archive["second_moment"].slice(parameter.name, moment_slice(model, parameter, &Moments::second));
  }
}

}  // namespace burnish
