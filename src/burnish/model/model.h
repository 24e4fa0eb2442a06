#pragma once

#include <memory>
#include <vector>

#include "burnish/model/cache_groups.h"
#include "burnish/model/footprint.h"
#include "burnish/model/heads.h"
#include "burnish/model/rope.h"

namespace burnish {

/// Weights with no parameters yet, on the device and in the dtype that the options ask for.
Weights empty_weights(const ModelOptions& options);

/// A decoder on a device: its blocks, and the one copy of the weights that both generation and training use.
/// Block 0 is the embedding, blocks 1 to `layer_count()` are the layers, and the heads come last. On the
/// general path block 0 is a `Module` that has all the layers, and block 1 is the heads.
class Model {
 public:
  /// All weights start at zero. `load_model` in pretrained.h fills them.
  Model(ModelConfig config, ModelOptions options);
  Model(std::shared_ptr<Module> module, const ModuleSpec& spec, ModelOptions options);

  /// A frozen snapshot of the model. Frozen weights are shared, so with LoRA only the adapter is copied.
  Model frozen_copy() const;

  const ModelConfig& config() const { return config_; }
  const ModelOptions& options() const { return options_; }
  const Weights& weights() const { return weights_; }
  Weights& weights() { return weights_; }
  at::Device device() const { return weights_.device(); }
  ops::Backend backend() const { return backend_; }

  Footprint footprint() const { return {count_parameters(weights_, !module_), weights_.dtype(), options_}; }

  /// The back end for the optimizer, which runs on the host if the weights are offloaded.
  ops::Backend optimizer_backend() const;

  /// For tests, which run one device's kernels on another.
  void use_backend(ops::Backend backend) { backend_ = backend; }

  int64_t block_count() const { return std::ssize(blocks_); }
  int64_t layer_count() const { return module_ ? module_->traits.layers : block_count() - 2; }
  const Block& block(int64_t index) const { return *blocks_[index]; }
  const Heads& heads() const { return static_cast<const Heads&>(*blocks_.back()); }
  BlockContext context(const Batch& batch) const { return {weights_, backend_, batch}; }

  /// Each pipeline stage's blocks.
  const std::vector<Range>& stages() const { return stages_; }
  bool owns(int64_t block) const { return weights_.blocks()[block].ownership == Ownership::owner; }

  /// Whether the language head's weight is in block 0.
  bool has_tied_head() const { return module_ || (config_.tied && !heads().is_classifier()); }
  /// Whether the base model's head is tied, but the adapter trains its own copy of one of the pair.
  bool is_untied_by_adapter() const { return is_untied_by_adapter_; }

  /// Null on the native path.
  Module* module() const { return module_.get(); }

  /// The language head's FLOPs, as a multiple of a layer's.
  double head_cost() const;

  /// For each size, the largest of any layer.
  const BlockSizes& max_layer_sizes() const {
    return module_ ? module_->traits.layer_sizes : max_layer_sizes_;
  }

  /// The bytes of one page of the cache, on the pipeline rank that needs most.
  int64_t page_bytes() const;

  /// The cache's bytes for each token that is within all windows.
  int64_t cache_bytes() const { return page_bytes() / ops::page_tokens * std::ssize(cache_windows()); }

  /// The window of each of the cache's groups.
  const std::vector<int64_t>& cache_windows() const { return cache_groups_.windows; }

  /// Allocates an uninitialised cache for each of this rank's blocks.
  std::vector<ops::LayerCache> make_cache(int64_t pages) const;

  /// The bytes of the recurrent layers' cache for one sequence, on the pipeline rank that needs most.
  int64_t state_bytes() const;
  std::vector<RecurrentCache> make_states(int64_t slots) const;

  const Routing& routing() const { return module_ ? module_->traits.routing : config_.routing; }

  /// Whether its batches have `expert_picks`, which those on the general path never do.
  bool has_expert_picks() const { return config_.routing.experts > 0; }

  /// Such a tensor in which nothing is picked yet.
  Tensor no_expert_picks(int64_t tokens) const {
    return at::full({tokens, layer_count(), config_.routing.per_token}, -1,
                    at::device(device()).dtype(at::kShort));
  }

  /// The number of rows in a block's output. From the last layer on, only the batch's outputs are computed.
  int64_t output_rows(int64_t block, const Batch& batch) const;

  /// The lowest block with a weight that trains, or `block_count()`. No gradient is needed below it.
  int64_t first_trained_block() const;
  bool has_added_tokens() const { return has_added_tokens_; }
  bool has_dropout() const { return options_.lora && options_.lora->lora_dropout > 0; }

  /// Computes a batch's `rotations`. The arguments are those of `RotaryEmbedding::rotation`.
  std::vector<Rotation> rotations(const Tensor& positions, const Tensor& is_long = {}) const;

  /// Exact host copies of frozen weights that the compute dtype rounds, so that saving gives them back.
  /// Each is in the parts that its file had.
  std::map<std::string, std::vector<Tensor>> unrounded_weights;

  /// The tensors of the config's `kept_modules` in the checkpoint and in the adapter, by their stored names.
  std::map<std::string, Tensor> kept_weights;
  std::map<std::string, Tensor> kept_adapter_weights;

 private:
  void allocate();

  ModelConfig config_;
  ModelOptions options_;
  bool has_added_tokens_ = false;
  bool is_untied_by_adapter_ = false;
  Weights weights_;
  ops::Backend backend_;
  std::shared_ptr<Module> module_;
  std::vector<std::shared_ptr<const Block>> blocks_;
  std::vector<Range> stages_;
  BlockSizes max_layer_sizes_;
  CacheGroups cache_groups_;
  std::vector<RotaryEmbedding> ropes_;
};

}  // namespace burnish
