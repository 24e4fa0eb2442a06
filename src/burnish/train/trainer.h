#pragma once

#include <memory>

#include "burnish/train/checkpoint.h"
#include "burnish/train/loop.h"

namespace burnish {

/// An algorithm with its memory plan and its checkpoints. The models must outlive it.
class Trainer {
 public:
  explicit Trainer(std::unique_ptr<Algorithm> algorithm, Mesh mesh = {});

  const MemoryPlan& memory_plan() const { return plan_; }

  /// Lets the algorithm precompute what it needs from the untrained model, for a dataset that will be
  /// evaluated later.
  void prepare(Dataset& dataset);

  /// Switches to the same algorithm with other options. An observer may call it. Evaluations use it at once,
  /// and training does after the next `Event::step_begin`.
  void set_algorithm(std::unique_ptr<Algorithm> algorithm);

  /// Replaces the algorithm's loss in later calls of `train` and `evaluate`, unless it is empty.
  void set_custom_loss(CustomLoss loss) { custom_loss_ = std::move(loss); }

  /// Starts a new run from the present weights and optimizer state, or resumes a checkpoint's run. It returns
  /// when its checkpoints are written. If it throws, `finish_saving` reports any error of the last
  /// checkpoint.
  Metrics train(const Task& task, const Observer& observer = {},
                const std::optional<std::filesystem::path>& checkpoint = {});

  /// The metrics of the whole dataset. An observer may call it.
  Metrics evaluate(const Task& task);

  /// For a custom loss to call: the algorithm's own loss and metrics on a whole dataset as one batch, on this
  /// rank alone. With a `gradient_scale`, it also adds that multiple of the loss's gradients.
  Metrics batch_loss(Dataset& batch, std::optional<double> gradient_scale, RandomKey dropout_key);

  /// For an observer to call, on `Event::save` or `Event::fault`.
  void save_checkpoint(const CheckpointRequest& request);

  /// Waits for the checkpoint that is being written, and throws if it failed. It waits for no other rank.
  void finish_saving() { checkpoint_writer_.finish(); }

  /// Loads a checkpoint's trained weights into the policy, and into any critic or reward model.
  void load_weights(const std::filesystem::path& checkpoint);

 private:
  MemoryPlan make_plan() const;
  void switch_algorithm();
  StateDict read(const std::filesystem::path& checkpoint) const;
  void resume(const std::filesystem::path& checkpoint);
  void serialize_plan(const Archive& archive);

  std::unique_ptr<Algorithm> algorithm_;
  std::unique_ptr<Algorithm> next_algorithm_;
  Mesh mesh_;
  CustomLoss custom_loss_;

  MemoryPlan plan_;
  CheckpointWriter checkpoint_writer_;
  std::unique_ptr<TrainingLoop> loop_;  ///< During `train`.
};

}  // namespace burnish
