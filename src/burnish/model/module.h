#pragma once

// The general path. A module that runs outside the engine, such as any transformers model, becomes one block.
// Its parameters and gradients are views of the engine's buffers, and its record is an autograd graph.

#include <functional>

#include "burnish/model/block.h"
#include "burnish/model/config.h"

namespace burnish {

/// What the engine must know of a module before it allocates its weights.
struct ModuleSpec {
  struct Weight {
    std::string name;
    std::vector<int64_t> shape;
    bool trainable = false;
    bool decays = false;
    bool is_table = false;  ///< Whether it is an embedding or a head.
  };

  std::vector<Weight> weights;
  std::string head_weight;  ///< These two name the language head's parameters, or are empty.
  std::string head_bias;
  int64_t vocabulary = 0;
  int64_t input_vocabulary = 0;
  int64_t hidden = 0;
  int64_t max_positions = 0;  ///< 0 if a sequence may have any length.
  std::optional<int64_t> pad_token;
};

/// What is found out by running a module.
struct ModuleTraits {
  /// Whether `forward` stops before the language head, which the engine then fuses with the loss.
  bool has_fused_head = false;
  float logit_scale = 1;
  float logit_cap = 0;
  bool shares_prefixes = false;

  int64_t layers = 1;
  BlockSizes layer_sizes;                      ///< The mean over the layers.
  std::vector<ops::AttentionShape> attention;  ///< Of each attention call that can use the paged KV cache.

  Routing routing;  ///< If its balance loss has a weight, `forward` can return its routers' logits.
};

struct ModuleOutput {
  /// [outputs, any]: the head's input if the head is fused, and otherwise the module's logits or scores.
  Tensor state;
  Tensor router_logits;  ///< [layers, the tokens of each sequence in turn, experts], if they were asked for.
  /// What the module's own loss has beyond the cross-entropy, as a sum over the outputs. Usually absent.
  Tensor own_loss;

  /// Adds into `gradients`, from the state's gradient and from an auxiliary loss that may be absent.
  std::function<void(const Tensor& gradient, const Tensor& loss, const std::vector<Tensor>& gradients)>
      backward;
};

class Module {
 public:
  virtual ~Module() = default;

  /// `weights` are in the compute dtype, and in the order of the spec.
  virtual ModuleOutput forward(const BlockContext& context, const std::vector<Tensor>& weights) = 0;

  /// Drops any cache of its own that generation has filled.
  virtual void clear_cache() = 0;

  ModuleTraits traits;
};

std::vector<ops::LayerCache> make_caches(const std::vector<ops::AttentionShape>& attention, int64_t pages,
                                         const at::TensorOptions& options);

/// Registers the spec's weights as block 0.
std::unique_ptr<Block> make_block(std::shared_ptr<Module> module, const ModuleSpec& spec, bool is_trainable,
                                  Weights& weights);

}  // namespace burnish
