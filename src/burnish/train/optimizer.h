#pragma once

#include "burnish/core/archive.h"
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

/// AdamW with clipping, over this rank's shards of one model's buffers.
class Optimizer {
 public:
  Optimizer(Model& model, const OptimizerOptions& options, double learning_rate);

  /// Steps at `factor` times the learning rate and zeroes the gradients. Returns their norm before clipping.
  /// If that or the loss is not finite, it returns NaN, and the weights and moments stay as they were.
  double step(double factor, double loss, const Mesh& mesh = {});

  /// Forgets the moments and any gradients, as at the start of a run.
  void reset();

  /// The moments and the trained weights. Those of a policy are in the model's own files, but for a value
  /// head.
  void carry(const Archive& archive, bool is_policy);

  Model& model() const { return model_; }

 private:
  double gradient_norm(const Mesh& mesh) const;

  Model& model_;
  OptimizerOptions options_;
  double learning_rate_;
  int64_t steps_ = 0;
};

}  // namespace burnish
