#pragma once

#include <memory>

#include "burnish/train/loop.h"
#include "burnish/train/saver.h"

namespace burnish {

/// An algorithm with its memory plan and its checkpoints. The models must outlive it.
class Trainer {
 public:
  /// `optimizers` are the states that the algorithm's optimizers use, which an earlier run may have filled.
  explicit Trainer(std::unique_ptr<Algorithm> algorithm, Mesh mesh = {},
                   std::vector<const OptimizerState*> optimizers = {});

  const MemoryPlan& memory_plan() const { return plan_; }

  /// Shows the algorithm a dataset that will be evaluated once training has changed the model.
  void prepare(Dataset& dataset);

  /// For an observer to call, with the same algorithm under other options. Evaluations use it at once, and
  /// training from the next `Event::step_begin` to return.
  void set_algorithm(std::unique_ptr<Algorithm> algorithm);

  /// Each call is a new run from the weights and the optimizer's moments as they are, or the rest of the one
  /// that a checkpoint holds.
  /// It ends only when its checkpoints are written. If it throws, `finish_saving` tells how the last one
  /// fared.
  Metrics train(Dataset& dataset, const Observer& observer = {},
                const std::optional<std::filesystem::path>& checkpoint = {});

  /// The metrics of the whole dataset. An observer may call it.
  Metrics evaluate(Dataset& dataset);

  /// For an observer to call, on `Event::save` or `Event::fault`.
  void save_checkpoint(const CheckpointRequest& request);

  /// Waits for the checkpoint that is being written, and throws if it failed. It waits for no other rank.
  void finish_saving() { saver_.finish(); }

  /// Gives the policy the trained weights of a checkpoint, and any critic or reward model too if it has them.
  void load_weights(const std::filesystem::path& checkpoint);

 private:
  MemoryPlan make_plan() const;
  void take_next_algorithm();
  Archived read(const std::filesystem::path& checkpoint) const;
  void resume(const std::filesystem::path& checkpoint);
  void carry_plan(const Archive& archive);

  std::unique_ptr<Algorithm> algorithm_;
  std::unique_ptr<Algorithm> next_algorithm_;
  Mesh mesh_;
  std::vector<const OptimizerState*> optimizers_;
  MemoryPlan plan_;
  Saver saver_;
  std::unique_ptr<Loop> loop_;  ///< During `train`.
};

}  // namespace burnish
