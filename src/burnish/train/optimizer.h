#pragma once

#include <functional>
#include <set>

#include "burnish/core/archive.h"
#include "burnish/ops/adamw.h"
#include "burnish/parallel/mesh.h"
#include "burnish/train/loss_scale.h"
#include "burnish/train/options.h"

namespace burnish {

/// AdamW, 8-bit AdamW or Muon with gradient clipping, over this rank's shards of one model. It owns its
/// state. The options come with each step, so all but `optim` can change while the state lives on.
class Optimizer {
 public:
  /// The memory that its state needs for a model on this rank.
  static int64_t state_bytes(const Model& model, const OptimizerOptions& options = {});

  /// The memory that it holds on a device now.
  int64_t allocated_bytes(at::Device device) const;

  /// Allocates any state that it lacks, as zeros, and gives the model its loss scale.
  void allocate(const Model& model, const OptimizerOptions& options);

  /// Divides the gradients by the loss scale. It must come before `step`.
  static void unscale(const Model& model);

  struct Result {
    /// Of the gradients before clipping. If that or the loss is not finite, it is NaN, and neither the
    /// weights nor the moments have changed.
    double norm = 0;
    bool has_lowered_loss_scale = false;
  };

  /// Updates the model and zeroes its gradients.
  Result step(const Model& model, const OptimizerOptions& options, double learning_rate, double loss,
              const Mesh& mesh);

  int64_t updates() const { return updates_; }

  /// Names the parameters that updates skip from now on, although the model computes their gradients.
  void set_frozen(std::set<std::string> names) { frozen_ = std::move(names); }

  /// Replaces the update with the user's own, which reads the clipped gradients, changes the master weights,
  /// and keeps its own state. It must be set before `allocate`, for a model that is not distributed.
  void set_custom_update(std::function<void()> update) { custom_update_ = std::move(update); }

  /// Transfers the state from one model to the same model loaded again with parameters frozen, added or
  /// resized.
  void transfer(const Model& from, const Model& to, const Mesh& mesh);

  void serialize(const Archive& archive, const Model& model);

 private:
  /// Muon has only the first.
  struct Moments {
    ops::Moment first;
    ops::Moment second;
  };

  /// A parameter's state, by the names in a checkpoint.
  std::map<std::string, Slice> slices(const Model& model, const Parameter& parameter) const;
  void update_blocks(const Model& model, double weight_decay, ops::AdamStep step) const;
  void update_parameters(const Model& model, double weight_decay, ops::AdamStep step, const Mesh& mesh);
  void update_custom(const Model& model, double gradient_scale) const;
  void allocate_moments(const Model& model);
  void set_loss_scale(const Model& model) const;

  std::string optim_;
  std::function<void()> custom_update_;
  std::map<std::string, Moments> moments_;  ///< Of this rank's part of each parameter.

  /// Plain AdamW's moments are views of these, which have the layout of each block's gradient.
  std::vector<Moments> of_blocks_;
  int64_t updates_ = 0;
  std::set<std::string> frozen_;
  LossScale loss_scale_;

  /// How many updates skipped each parameter. As in PyTorch, its bias correction counts only the others.
  std::map<std::string, int64_t> missed_updates_;
};

}  // namespace burnish
