#pragma once

#include <set>

#include "burnish/core/archive.h"
#include "burnish/ops/adamw.h"
#include "burnish/parallel/mesh.h"

namespace burnish {

struct OptimizerOptions {
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_epsilon = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;  ///< 0 does not clip.

  void visit(OptionVisitor& visit);
  void check() const;
};

/// AdamW's state for one model. It outlives an `Optimizer`, whose options may change.
struct OptimizerState {
  /// Each is laid out as its block's gradient is.
  struct Moments {
    Tensor first;
    Tensor second;
  };

  std::vector<Moments> blocks;
  int64_t updates = 0;
  /// The parameters that updates now leave alone, although the model computes their gradients.
  std::set<std::string> frozen;
  /// By parameter: how many of the updates left it alone. As in PyTorch, its bias correction counts the
  /// others.
  std::map<std::string, int64_t> missed_updates;

  /// Makes the moments that the model's blocks lack, as zeros.
  void allocate(const Model& model);

  /// This state of `from` for `to`, the same model loaded with other parameters frozen, added or resized.
  OptimizerState moved(const Model& from, const Model& to, const Mesh& mesh) const;
};

/// AdamW with clipping, over this rank's shards of one model's buffers.
class Optimizer {
 public:
  Optimizer(Model& model, OptimizerState& state, const OptimizerOptions& options, double learning_rate);

  /// Steps at `factor` times the learning rate and zeroes the gradients. Returns their norm before clipping.
  /// If that or the loss is not finite, it returns NaN, and the weights and moments stay as they were.
  double step(double factor, double loss, const Mesh& mesh = {});

  /// Zeroes the gradients for a run. The moments go on from any earlier run, as in transformers.
  void start();

  /// The moments, and then the weights.
  void carry(const Archive& archive, bool is_policy);

  /// The trained weights. Those of a policy are in the model's own files, but for a value head.
  void carry_weights(const Archive& archive, bool is_policy) const;

  Model& model() const { return model_; }

 private:
  double gradient_norm(const Mesh& mesh) const;
  void update_blocks(ops::AdamStep step) const;
  void update_parameters(ops::AdamStep step);

  Model& model_;
  OptimizerState& state_;
  OptimizerOptions options_;
  double learning_rate_;
};

}  // namespace burnish
