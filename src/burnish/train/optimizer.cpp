#include "burnish/train/optimizer.h"

#include <cmath>

#include "burnish/core/numbers.h"
#include "burnish/ops/quantized.h"
#include "burnish/train/muon.h"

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

constexpr std::string_view plain_adamw = "adamw_torch_fused";
constexpr std::string_view custom_optim = "custom";

enum class Method { adamw, adamw_8bit, muon };

Method method_of(const Model& model, const Parameter& parameter, const std::string& optim) {
  if (optim == "muon") return takes_muon(model, parameter) ? Method::muon : Method::adamw;
  // As in transformers, small tensors and input embeddings keep float32 moments. A block of moments must not
  // span two shards, and so must start at a multiple of its size.
  const Weights& weights = model.weights();
  const bool is_input_table =
      parameter.role == Role::embedding && !parameter.name.starts_with(language_head_name);
  const bool is_8bit = optim == "adamw_8bit" && parameter.stored_size() >= min_8bit_elements &&
                       weights.offset_of(parameter) % ops::moment_block == 0 &&
                       (!is_input_table || weights.rounds_at_random());
  return is_8bit ? Method::adamw_8bit : Method::adamw;
}

Slice gradient_slice(const Model& model, const Parameter& parameter) {
  return model.weights().slice(parameter, &BlockBuffers::gradient);
}

/// Updates the part of a block's buffers that `select` gives.
void update(const Model& model, int64_t block, const std::function<Tensor(const Tensor&)>& select,
            const ops::Moment& first, const ops::Moment& second, const ops::AdamStep& step) {
  const BlockBuffers& buffers = model.weights().blocks()[block];
  ops::adamw(model.optimizer_backend(),
             {.master = select(buffers.master),
              .compute = buffers.compute.is_same(buffers.master) ? Tensor() : select(buffers.compute),
              .gradient = select(buffers.gradient),
              .first = first,
              .second = second},
             step);
}

}  // namespace

void OptimizerOptions::check() const {
  require_one_of("optim", optim, {plain_adamw, "adamw_8bit", "muon"});
  require_fraction("adam_beta1", adam_beta1);
  require_fraction("adam_beta2", adam_beta2);
  require_positive("adam_epsilon", adam_epsilon);
  require_at_least("weight_decay", weight_decay, 0);
}

int64_t Optimizer::state_bytes(const Model& model, const OptimizerOptions& options) {
  int64_t bytes = 0;
  if (options.optim == plain_adamw) {
    for (const BlockBuffers& block : model.weights().blocks())
      bytes += block.gradient.defined() ? 2 * block.gradient.numel() * float_bytes : 0;
    return bytes;
  }
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.trainable) continue;
    const int64_t size = gradient_slice(model, parameter).values.numel();
    const Method method = method_of(model, parameter, options.optim);
    const int64_t moment = method == Method::adamw_8bit
                               ? size + divide_up(size, ops::moment_block) * float_bytes
                               : size * float_bytes;
    bytes += method == Method::muon ? moment : 2 * moment;
  }
  return bytes;
}

int64_t Optimizer::allocated_bytes(at::Device device) const {
  int64_t bytes = 0;
  for (const auto& [name, moments] : moments_) {
    for (const Tensor& part :
         {moments.first.values, moments.first.scales, moments.second.values, moments.second.scales}) {
      if (part.defined() && part.device() == device) bytes += static_cast<int64_t>(part.nbytes());
    }
  }
  return bytes;
}

void Optimizer::allocate(const Model& model, const OptimizerOptions& options) {
  const std::string optim = custom_update_ ? std::string(custom_optim) : options.optim;
  require(!model.weights().rounds_at_random() || (optim != "muon" && optim != custom_optim),
          "bf16_stochastic_round needs AdamW, not {}.", optim == "muon" ? "Muon" : "a PyTorch optimizer");
  if (optim_ != optim) {
    require(updates_ == 0 || custom_update_,
            "optim cannot change once the optimizer has taken a step. Make a new trainer.");
    moments_.clear();
    of_blocks_.clear();
    optim_ = optim;
  }
  set_loss_scale(model);
  if (!custom_update_) allocate_moments(model);
}

void Optimizer::allocate_moments(const Model& model) {
  const Weights& weights = model.weights();
  const auto zeros = [&](int64_t size, at::ScalarType dtype = at::kFloat) {
    return persistent_zeros(size, at::device(weights.storage_device()).dtype(dtype));
  };
  for (size_t block = of_blocks_.size(); optim_ == plain_adamw && block < weights.blocks().size(); ++block) {
    const Tensor& gradient = weights.blocks()[block].gradient;
    const int64_t size = gradient.defined() ? gradient.numel() : 0;
    of_blocks_.push_back({{zeros(size)}, {zeros(size)}});
  }
  const bool has_maps = optim_ == "adamw_8bit";
  const Tensor signed_map =
      has_maps ? ops::dynamic_map(/*is_signed=*/true).to(weights.storage_device()) : Tensor();
  const Tensor unsigned_map =
      has_maps ? ops::dynamic_map(/*is_signed=*/false).to(weights.storage_device()) : Tensor();
  for (const Parameter& parameter : weights.parameters()) {
    if (!parameter.trainable) continue;
    const int64_t size = gradient_slice(model, parameter).values.numel();
    const Method method = method_of(model, parameter, optim_);
    const auto moment = [&](ops::Moment Moments::*which, const Tensor& map) -> ops::Moment {
      if (optim_ == plain_adamw)
        return {weights.slice(parameter, (of_blocks_[weights.block_of(parameter)].*which).values)
                    .values.to(at::kFloat)};
      if (method == Method::adamw_8bit)
        return {zeros(size, at::kByte), zeros(divide_up(size, ops::moment_block)), map};
      return {method == Method::muon && which == &Moments::second ? Tensor() : zeros(size)};
    };
    if (!moments_.contains(parameter.name))
      moments_[parameter.name] = {moment(&Moments::first, signed_map),
                                  moment(&Moments::second, unsigned_map)};
    require(moments_[parameter.name].first.values.numel() == size,
            "The optimizer's state belongs to another model.");
  }
}

void Optimizer::set_loss_scale(const Model& model) const {
  if (model.weights().dtype() == at::kHalf) model.weights().loss_scale = loss_scale_.value;
}

void Optimizer::unscale(const Model& model) {
  const Weights& weights = model.weights();
  for (const BlockBuffers& block : weights.blocks()) {
    if (block.gradient.defined() && weights.loss_scale != 1) block.gradient.div_(weights.loss_scale);
  }
}

Optimizer::Result Optimizer::step(const Model& model, const OptimizerOptions& options, double learning_rate,
                                  double loss, const Mesh& mesh) {
  const Weights& weights = model.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (parameter.trainable && frozen_.contains(parameter.name))
      weights.slice(parameter, &BlockBuffers::gradient).values.zero_();
  }
  const double norm = gradient_norm(model, mesh);
  weights.has_gradients = false;
  // Scaling cannot mend a forward pass that overflows.
  const bool has_lowered =
      weights.dtype() == at::kHalf && std::isfinite(loss) && loss_scale_.update(!std::isfinite(norm));
  set_loss_scale(model);
  if (!std::isfinite(norm) || !std::isfinite(loss)) {
    weights.zero_gradients();
    return {NAN, has_lowered};
  }
  const double max_norm = options.max_grad_norm;
  const ops::AdamStep step{.learning_rate = learning_rate,
                           .beta1 = options.adam_beta1,
                           .beta2 = options.adam_beta2,
                           .epsilon = options.adam_epsilon,
                           .gradient_scale = max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1,
                           .number = ++updates_};
  if (custom_update_) {
    update_custom(model, step.gradient_scale);
  } else if (optim_ == plain_adamw && !weights.rounds_at_random() && frozen_.empty() &&
             missed_updates_.empty()) {
    update_blocks(model, options.weight_decay, step);
  } else {
    update_parameters(model, options.weight_decay, step, mesh);
  }
  return {norm};
}

void Optimizer::update_custom(const Model& model, double gradient_scale) const {
  const Weights& weights = model.weights();
  for (const BlockBuffers& block : weights.blocks()) {
    if (block.gradient.defined() && gradient_scale != 1) block.gradient.mul_(gradient_scale);
  }
  custom_update_();
  weights.zero_gradients();
  weights.refresh();
}

void Optimizer::update_blocks(const Model& model, double weight_decay, ops::AdamStep step) const {
  for (int64_t block = 0; block < model.block_count(); ++block) {
    const BlockBuffers& buffers = model.weights().blocks()[block];
    if (!buffers.gradient.defined()) continue;
    const int64_t decayed = weight_decay > 0 ? buffers.decayed : 0;
    for (const Range range : {Range{0, decayed}, Range{decayed, buffers.master.numel()}}) {
      if (range.size() == 0) continue;
      step.weight_decay = range.end <= decayed ? weight_decay : 0;
      const auto select = [&](const Tensor& buffer) { return range.of(buffer); };
      const Moments& moments = of_blocks_[block];
      update(model, block, select, {select(moments.first.values)}, {select(moments.second.values)}, step);
    }
  }
}

void Optimizer::update_parameters(const Model& model, double weight_decay, ops::AdamStep step,
                                  const Mesh& mesh) {
  const Weights& weights = model.weights();
  const RandomKey rounding = derive_key(purpose_key(model.options().seed, Purpose::rounding), updates_);
  std::map<int64_t, std::vector<MuonMatrix>> for_muon;
  for (const Parameter& parameter : weights.parameters()) {
    if (!parameter.trainable) continue;
    int64_t& missed = missed_updates_[parameter.name];
    if (frozen_.contains(parameter.name)) {
      ++missed;
      continue;
    }
    const int64_t block = weights.block_of(parameter);
    const Moments& moments = moments_.at(parameter.name);
    if (!moments.second.values.defined()) {
      if (model.owns(block)) for_muon[block].push_back({&parameter, moments.first.values});
      continue;
    }
    if (moments.first.values.numel() == 0) continue;
    step.number = updates_ - missed;
    step.weight_decay = parameter.columns > 0 ? weight_decay : 0;
    step.rounding_key = derive_key(rounding, &parameter - weights.parameters().data());
    step.first_element = weights.slice(parameter).first;
    const auto select = [&](const Tensor& buffer) { return weights.slice(parameter, buffer).values; };
    update(model, block, select, moments.first, moments.second, step);
  }
  for (const auto& [block, matrices] : for_muon)
    muon(model, matrices, {step.learning_rate, weight_decay, step.gradient_scale}, mesh);
  std::erase_if(missed_updates_, [](const auto& named) { return named.second == 0; });
}

std::map<std::string, Slice> Optimizer::slices(const Model& model, const Parameter& parameter) const {
  const Moments& moments = moments_.at(parameter.name);
  Slice like_gradient = gradient_slice(model, parameter);
  const auto of = [&](const Tensor& values) {
    like_gradient.values = values;
    return like_gradient;
  };
  if (!moments.second.values.defined()) return {{"momentum", of(moments.first.values)}};
  if (!moments.first.scales.defined())
    return {{"first_moment", of(moments.first.values)}, {"second_moment", of(moments.second.values)}};
  const auto of_scales = [&](const Tensor& scales) {
    return Slice{.shape = {divide_up(parameter.stored_size(), ops::moment_block)},
                 .first = like_gradient.first / ops::moment_block,
                 .values = scales,
                 .is_copy = like_gradient.is_copy};
  };
  return {{"first_codes", of(moments.first.values)},
          {"second_codes", of(moments.second.values)},
          {"first_scales", of_scales(moments.first.scales)},
          {"second_scales", of_scales(moments.second.scales)}};
}

void Optimizer::transfer(const Model& from, const Model& to, const Mesh& mesh) {
  Optimizer next;
  next.optim_ = optim_;
  next.updates_ = updates_;
  next.loss_scale_ = loss_scale_;
  for (const Parameter& parameter : to.weights().parameters()) {
    if (updates_ == 0 || !parameter.trainable) continue;
    const Parameter* earlier = from.weights().find(parameter.name);
    if (!moments_.contains(parameter.name) || earlier == nullptr || !earlier->trainable ||
        earlier->shape() != parameter.shape() ||
        method_of(from, *earlier, optim_) != method_of(to, parameter, optim_)) {
      next.missed_updates_[parameter.name] = updates_;
      continue;
    }
    if (missed_updates_.contains(parameter.name))
      next.missed_updates_[parameter.name] = missed_updates_.at(parameter.name);
    if (next.moments_.empty()) next.allocate(to, {.optim = optim_});
    const std::map<std::string, Slice> before = slices(from, *earlier);
    for (const auto& [name, slice] : next.slices(to, parameter)) slice.fill(mesh.gather(before.at(name)));
  }
  *this = std::move(next);
}

void Optimizer::serialize(const Archive& archive, const Model& model) {
  std::string stored_optim = archive.is_loading() ? std::string(plain_adamw) : optim_;
  if (archive.has("optim") || stored_optim != plain_adamw) archive.value("optim", stored_optim);
  require(stored_optim == optim_, "it has the state of optim={}, and this run has optim={}", stored_optim,
          optim_);
  archive.value("updates", updates_);
  if (archive.is_loading()) missed_updates_.clear();
  if (archive.has("missed_updates") || !missed_updates_.empty())
    archive.value("missed_updates", missed_updates_);
  if (model.weights().dtype() == at::kHalf) loss_scale_.serialize(archive["loss_scale"]);
  set_loss_scale(model);
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.trainable || optim_ == custom_optim) continue;
    for (const auto& [name, slice] : slices(model, parameter)) archive[name].slice(parameter.name, slice);
  }
}

}  // namespace burnish
