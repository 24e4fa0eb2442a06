#include "burnish/model/model.h"

#include "burnish/core/device.h"
#include "burnish/model/embedding.h"
#include "burnish/model/layer.h"

namespace burnish {
namespace {

Weights empty_weights(const ModelOptions& options) {
  const at::Device device = device_named(options.device);
  const bool bf16 = options.bf16.value_or(has_bfloat16(device));
  require(!bf16 || !device.is_cuda() || has_bfloat16(device),
          "bf16 needs an Ampere GPU or a later one. Set bf16 to false.");
  return {device, bf16 ? at::kBFloat16 : at::kFloat, options.partition};
}

/// PEFT trains a copy of each module that it saves, which parts a tied pair unless it is told to keep them
/// tied.
bool adapter_unties(const ModelConfig& config, const std::optional<LoraOptions>& lora) {
  return lora && !lora->ensure_weight_tying &&
         (lora->saves(language_head_name) || lora->saves(config.names.tokens));
}

}  // namespace

Model::Model(ModelConfig config, ModelOptions options)
    : config_(std::move(config)),
      options_(std::move(options)),
      has_added_tokens_(options_.vocab_size > config_.vocabulary),
      weights_(empty_weights(options_)),
      backend_(ops::choose_backend(weights_.device(), options_.use_fused_kernels)) {
  options_.check();
  config_.vocabulary = std::max(config_.vocabulary, options_.vocab_size);
  config_.tied = config_.tied && !adapter_unties(config_, options_.lora);

  const auto next_builder = [&] { return BlockBuilder(weights_, config_, options_, block_count()); };
  const auto embedding = std::make_shared<Embedding>(config_, next_builder());
  blocks_.push_back(embedding);
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    blocks_.push_back(std::make_shared<Layer>(config_, layer, next_builder()));
  }
  blocks_.push_back(std::make_shared<Heads>(config_, options_, embedding->tokens(), next_builder()));

  if (options_.lora) {
    const std::vector<Parameter>& all = weights_.parameters();
    require(std::any_of(all.begin(), all.end(), [](const Parameter& one) { return one.is_lora(); }),
            "LoRA's target_modules, {}, name no linear module of this model. It has {}, among others.",
            options_.lora->target_modules, config_.names.in_layer(0, config_.names.qkv.front()));
  }
  stages_ = cut_stages(options_.partition.stages, config_.layers, head_cost());
  weights_.allocate(stages_, has_tied_head());
  if (!config_.frequencies.empty()) frequencies_ = to_tensor(config_.frequencies, device());
}

Model Model::frozen_copy() const {
  Model copy = *this;
  copy.weights_ = weights_.frozen_copy();
  copy.options_.trainable = false;
  return copy;
}

ops::Backend Model::resting_backend() const {
  return options_.partition.offload ? ops::choose_backend(at::kCPU, options_.use_fused_kernels) : backend_;
}

int64_t Model::first_trained_block() const {
  int64_t block = 0;
  while (block < block_count() && !weights_.trains(block)) ++block;
  return block;
}

Tensor Model::rotation(const Tensor& positions) const {
  if (!frequencies_.defined()) return {};
  const Tensor angles = positions.unsqueeze(1) * frequencies_;
  return at::cat({angles.cos(), angles.sin()}, 1);
}

}  // namespace burnish
