#pragma once

#include <memory>
#include <vector>

#include "burnish/model/heads.h"

namespace burnish {

/// A decoder on a device: its blocks, and the one copy of the weights that both generation and training use.
/// Block 0 is the embedding, blocks 1 to `config().layers` are the layers, and the heads come last.
class Model {
 public:
  /// With all weights zero. pretrained.h fills them.
  Model(ModelConfig config, ModelOptions options);

  /// The model as it is now, never to train. Frozen weights are shared, so with LoRA only the adapter is
  /// copied.
  Model frozen_copy() const;

  const ModelConfig& config() const { return config_; }
  const ModelOptions& options() const { return options_; }
  const Weights& weights() const { return weights_; }
  Weights& weights() { return weights_; }
  at::Device device() const { return weights_.device(); }
  ops::Backend backend() const { return backend_; }

  /// For the optimizer, which works where the weights rest.
  ops::Backend resting_backend() const;

  /// For tests, which run one device's kernels on another.
  void use_backend(ops::Backend backend) { backend_ = backend; }

  int64_t block_count() const { return std::ssize(blocks_); }
  const Block& block(int64_t index) const { return *blocks_[index]; }
  const Heads& heads() const { return static_cast<const Heads&>(*blocks_.back()); }
  BlockContext context(const Batch& batch) const { return {weights_, backend_, batch}; }

  /// Each pipeline stage's blocks.
  const std::vector<Range>& stages() const { return stages_; }
  bool holds(int64_t block) const { return weights_.blocks()[block].holding == Holding::own; }
  bool has_tied_head() const { return config_.tied && heads().language(); }

  /// What the heads cost, as a multiple of a layer.
  double head_cost() const { return heads().language() ? config_.head_cost() : 0; }

  /// The lowest block with a weight that trains, or `block_count()`. No gradient is needed below it.
  int64_t first_trained_block() const;
  bool has_added_tokens() const { return has_added_tokens_; }
  bool has_dropout() const { return options_.lora && options_.lora->lora_dropout > 0; }

  /// A batch's `rotation`, from its positions.
  Tensor rotation(const Tensor& positions) const;

  /// Exact host copies of frozen weights that the compute dtype rounds, so that saving gives them back.
  std::map<std::string, Tensor> originals;

 private:
  ModelConfig config_;
  ModelOptions options_;
  bool has_added_tokens_;
  Weights weights_;
  ops::Backend backend_;
  std::vector<std::shared_ptr<const Block>> blocks_;
  std::vector<Range> stages_;
  Tensor frequencies_;
};

}  // namespace burnish
