#pragma once

#include <set>

#include "burnish/core/archive.h"
#include "burnish/ops/adamw.h"
#include "burnish/parallel/mesh.h"
#include "burnish/train/options.h"

namespace burnish {

/// AdamW with gradient clipping, over this rank's shards of one model. It owns its moments. The options come
/// with each step, so they can change while the state lives on.
class AdamW {
 public:
  static constexpr int64_t state_bytes_per_parameter = 2 * sizeof(float);

  /// The memory that its state needs for a model on this rank.
  static int64_t state_bytes(const Model& model);

  /// The memory that it holds on a device now.
  int64_t allocated_bytes(at::Device device) const;

  /// Allocates any state that it lacks, as zeros.
  void allocate(const Model& model);

  /// Updates the model and zeroes its gradients. Returns their norm before clipping. If that or the loss is
  /// not finite, it returns NaN and changes neither the weights nor the state.
  double step(const Model& model, const OptimizerOptions& options, double learning_rate, double loss,
              const Mesh& mesh);

  int64_t updates() const { return updates_; }

  /// Names the parameters that updates skip from now on, although the model computes their gradients.
  void set_frozen(std::set<std::string> names) { frozen_ = std::move(names); }

  /// Transfers the state from one model to the same model loaded again with parameters frozen, added or
  /// resized.
  void transfer(const Model& from, const Model& to, const Mesh& mesh);

  void serialize(const Archive& archive, const Model& model);

 private:
  /// Each has the layout of its block's gradient.
  struct Moments {
    Tensor first;
    Tensor second;
  };

  Slice moment_slice(const Model& model, const Parameter& parameter, Tensor Moments::*moment) const;
  void update(const Model& model, int64_t block, const std::function<Tensor(const Tensor&)>& select,
              const ops::AdamStep& step) const;
  void update_blocks(const Model& model, double weight_decay, ops::AdamStep step) const;
  void update_parameters(const Model& model, double weight_decay, ops::AdamStep step);

  std::vector<Moments> moments_;
  int64_t updates_ = 0;
  std::set<std::string> frozen_;

  /// How many updates skipped each parameter. As in PyTorch, its bias correction counts only the others.
  std::map<std::string, int64_t> missed_updates_;
};

}  // namespace burnish
