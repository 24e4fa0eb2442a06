#include "burnish/model/model.h"

#include <map>
#include <set>

#include "burnish/core/device.h"
#include "burnish/model/embedding.h"
#include "burnish/model/layer.h"

namespace burnish {
namespace {

/// PEFT trains a copy of each module in modules_to_save, which unties a tied pair unless ensure_weight_tying
/// is set.
bool adapter_unties(const ModelConfig& config, const std::optional<LoraOptions>& lora) {
  return lora && !lora->ensure_weight_tying &&
         (lora->saves(language_head_name) || lora->saves(config.embedding_module()));
}

BlockSizes elementwise_max(BlockSizes one, const BlockSizes& other) {
  if (other.base_flops > one.base_flops) one.largest_matrix = other.largest_matrix;
  for (const auto size : {&BlockSizes::input_bytes, &BlockSizes::record_bytes, &BlockSizes::cache_bytes,
                          &BlockSizes::base_flops, &BlockSizes::forward_flops, &BlockSizes::recompute_flops,
                          &BlockSizes::weight_gradient_flops}) {
    one.*size = std::max(one.*size, other.*size);
  }
  return one;
}

}  // namespace

Weights empty_weights(const ModelOptions& options) {
  const at::Device device = device_named(options.device);
  const bool bf16 = options.bf16.value_or(!options.fp16 && has_bfloat16(device));
  require(!bf16 || !device.is_cuda() || has_bfloat16(device),
          "bf16 needs an Ampere GPU or a later one. Set fp16 in its place.");
  require(!bf16 || !options.fp16, "bf16 and fp16 are both set. Choose one.");
  require(bf16 || !options.bf16_stochastic_round, "bf16_stochastic_round needs bf16.");
  const at::ScalarType narrow = bf16 ? at::kBFloat16 : at::kHalf;
  return {device, bf16 || options.fp16 ? narrow : at::kFloat,
          options.bf16_stochastic_round ? narrow : at::kFloat, options.partition};
}

Model::Model(ModelConfig config, ModelOptions options)
    : config_(std::move(config)),
      options_(std::move(options)),
      has_added_tokens_(options_.vocab_size > config_.vocabulary),
      weights_(empty_weights(options_)),
      backend_(ops::choose_backend(weights_.device(), options_.use_fused_kernels)) {
  options_.check();
  config_.vocabulary = std::max(config_.vocabulary, options_.vocab_size);
  if (config_.routing.experts > 0)
    config_.routing.aux_loss_coef = options_.router_aux_loss_coef.value_or(config_.routing.aux_loss_coef);
  is_untied_by_adapter_ = config_.tied && adapter_unties(config_, options_.lora);
  config_.tied = config_.tied && !is_untied_by_adapter_;

  const auto next_builder = [&] { return BlockBuilder(weights_, config_, options_, block_count()); };
  const auto embedding = std::make_shared<Embedding>(config_, next_builder());
  blocks_.push_back(embedding);
  for (const LayerSpec& spec : config_.layers) {
    BlockBuilder builder = next_builder();
    blocks_.push_back(make_block(spec, builder));
    max_layer_sizes_ = elementwise_max(max_layer_sizes_, blocks_.back()->sizes());
  }
  blocks_.push_back(std::make_shared<Heads>(config_, options_, embedding->tokens(), next_builder()));

  if (options_.lora) {
    const std::vector<Parameter>& all = weights_.parameters();
    const auto linear = std::find_if(all.begin(), all.end(), [&](const Parameter& one) {
      return one.role == Role::matrix && weights_.block_of(one) > 0;
    });
    require(std::any_of(all.begin(), all.end(), [](const Parameter& one) { return one.is_lora(); }),
            "LoRA's target_modules, {}, name no linear module of this model. It has {}, among others.",
            options_.lora->target_modules, linear->name.substr(0, linear->name.rfind('.')));
  }
  std::vector<BlockSizes> sizes(blocks_.size());
  std::ranges::transform(blocks_, sizes.begin(), [](const auto& one) { return one->sizes(); });
  cache_groups_ = group_caches(sizes);
  stages_ = assign_stages(options_.partition.stages, layer_count(), head_cost());
  allocate();
  for (const RopeSpec& rope : config_.ropes) ropes_.emplace_back(rope, device());
}

Model::Model(std::shared_ptr<Module> module, const ModuleSpec& spec, ModelOptions options)
    : config_{.learned_positions = spec.max_positions,
              .hidden = spec.hidden,
              .vocabulary = spec.vocabulary,
              .input_vocabulary = spec.input_vocabulary,
              .pad_token = spec.pad_token},
      options_(std::move(options)),
      weights_(empty_weights(options_)),
      backend_(ops::choose_backend(weights_.device(), options_.use_fused_kernels)),
      module_(std::move(module)),
      stages_{{0, 2}} {
  options_.check();
  require(!options_.fp16, "fp16 needs the native path.");
  require(options_.partition.stages.ranks == 1,
          "A pipeline needs the native path, because the general path runs a model as one block.");
  blocks_.push_back(make_block(module_, spec, options_.trainable, weights_));
  blocks_.push_back(std::make_shared<Heads>(module_, spec, options_, weights_,
                                            BlockBuilder(weights_, config_, options_, 1)));
  weights_.reserve_blocks(block_count());
  allocate();
}

void Model::allocate() {
  weights_.lay_out(stages_, has_tied_head());
  if (!device().is_meta()) footprint().require_fits(weights_.storage_device());
  weights_.allocate();
}

Model Model::frozen_copy() const {
  Model copy = *this;
  copy.weights_ = weights_.frozen_copy();
  copy.options_.trainable = false;
  return copy;
}

ops::Backend Model::optimizer_backend() const {
  return options_.partition.offload ? ops::choose_backend(at::kCPU, options_.use_fused_kernels) : backend_;
}

int64_t Model::first_trained_block() const {
  int64_t block = 0;
  while (block < block_count() && !weights_.trains(block)) ++block;
  return block;
}

double Model::head_cost() const {
  return static_cast<double>(heads().sizes().base_flops) / static_cast<double>(max_layer_sizes_.base_flops);
}

int64_t Model::page_bytes() const {
  if (module_) return block(0).sizes().cache_bytes * ops::page_tokens;
  const StageLayout& layout = options_.partition.stages;
  std::vector<int64_t> by_rank(layout.ranks);
  std::set<std::pair<int64_t, int64_t>> counted;
  for (int64_t stage = 0; stage < layout.count(); ++stage) {
    const int64_t rank = layout.rank_of(stage);
    for (int64_t index = stages_[stage].first; index < stages_[stage].end; ++index) {
      if (counted.emplace(rank, cache_groups_.places[index].buffer).second)
        by_rank[rank] += block(index).sizes().cache_bytes;
    }
  }
  return std::ranges::max(by_rank) * ops::page_tokens;
}

int64_t Model::state_bytes() const {
  const StageLayout& layout = options_.partition.stages;
  std::vector<int64_t> by_rank(layout.ranks);
  for (int64_t stage = 0; stage < layout.count(); ++stage) {
    for (int64_t index = stages_[stage].first; index < stages_[stage].end; ++index)
      by_rank[layout.rank_of(stage)] += block(index).sizes().state_bytes;
  }
  return std::ranges::max(by_rank);
}

std::vector<RecurrentCache> Model::make_states(int64_t slots) const {
  std::vector<RecurrentCache> states(block_count());
  for (int64_t index = 0; index < block_count(); ++index) {
    if (owns(index)) states[index] = block(index).make_states(weights_, slots);
  }
  return states;
}

std::vector<ops::LayerCache> Model::make_cache(int64_t pages) const {
  if (module_)
    return make_caches(module_->traits.attention, pages, at::device(device()).dtype(weights_.dtype()));
  std::vector<ops::LayerCache> cache(block_count());
  std::map<int64_t, ops::LayerCache> buffers;
  for (int64_t index = 0; index < block_count(); ++index) {
    if (!owns(index)) continue;
    const CacheGroups::Place place = cache_groups_.places[index];
    if (!buffers.contains(place.buffer)) buffers[place.buffer] = block(index).make_cache(weights_, pages);
    cache[index] = buffers[place.buffer];
    cache[index].group = place.group;
  }
  return cache;
}

int64_t Model::output_rows(int64_t block, const Batch& batch) const {
  return (block >= std::max<int64_t>(block_count() - 2, 1) && batch.output_rows.defined() ? batch.output_rows
                                                                                          : batch.tokens)
      .numel();
}

std::vector<Rotation> Model::rotations(const Tensor& positions, const Tensor& is_long) const {
  std::vector<Rotation> rotations;
  rotations.reserve(ropes_.size());
  for (const RotaryEmbedding& rope : ropes_) rotations.push_back(rope.rotation(positions, is_long));
  return rotations;
}

}  // namespace burnish
