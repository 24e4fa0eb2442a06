#pragma once

#include <deque>

#include "burnish/train/data_loader.h"
#include "burnish/train/memory_plan.h"
#include "burnish/train/model_runner.h"
#include "burnish/train/optimizer.h"
#include "burnish/train/progress.h"

namespace burnish {

/// A model that an algorithm trains.
struct TrainedModel {
  std::string role;  ///< "policy", "critic" or "reward_model". It starts the model's keys in a checkpoint.
  Model& model;
  Optimizer& optimizer;
  OptimizerOptions options;
  double learning_rate = 0;
  bool follows_lr_schedule = true;

  bool is_policy() const { return role == "policy"; }
};

/// What the training loop gives an algorithm for one step.
struct Step {
  ModelRunner& runner;
  DataLoader& loader;
  Task task;
  int64_t number = 1;   ///< Counted from 1.
  int64_t batches = 1;  ///< Fewer than `BatchShape::batches_per_step` at the end of an epoch.
  double learning_rate_factor = 1;
  std::function<void(Event)> notify;
  bool has_updated = false;
  bool has_skipped = false;  ///< Whether an update was skipped because its loss or gradient was not finite.
  std::optional<double> loss_scale;  ///< The policy's after its update, if it computes in float16.

  /// Calls `DataLoader::take`, and times it.
  std::vector<Example> take(int64_t count, int64_t unit) const;

  /// Steps a model's optimizer, and returns the gradient's norm. Observers are told only of the policy's.
  double update(const TrainedModel& trained, double loss);
};

/// How an algorithm consumes its data. One fetch reads `rows` rows and yields `batches` batches.
struct BatchShape {
  int64_t rows = 1;
  int64_t batches = 1;
  bool keeps_remainder = false;  ///< Whether an epoch's last rows are used even if they are fewer.
  int64_t batches_per_step = 1;
  int64_t evaluation_rows = 1;
  RowOrder order;
};

/// A loss that the user computes with the model's own forward pass. It takes the numbers of the rows of a
/// step or of an evaluation's batch, which are those of the dataset's latest fetch, and returns the same
/// metrics on all ranks, with `loss` and `num_tokens`. In training it adds this rank's share of the
/// gradients, times `loss_scale`.
using CustomLoss =
    std::function<Metrics(const std::vector<int64_t>& rows, bool is_training, double loss_scale)>;

/// The part of a trainer that differs between SFT, DPO, GRPO and the others: what a step does with its rows.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  const TrainingOptions& options() const { return training_options_; }
  const Model& policy() const { return trained_models_.front().model; }
  virtual BatchShape batch_shape() const = 0;
  virtual MemoryNeeds memory_needs() const;

  /// Called before training, for example to precompute reference log-probabilities.
  virtual void prepare(ModelRunner& /*runner*/, Dataset& /*dataset*/) {}

  /// Called at the start of a run. The optimizers keep their state from any earlier run, as in transformers.
  virtual void start();

  /// The metrics include `loss`, `grad_norm` and this step's `num_tokens`.
  virtual Metrics step(Step& step) = 0;

  /// Returns the metrics of a whole dataset.
  virtual Metrics evaluate(ModelRunner& runner, const Task& task) = 0;

  /// The same two with the user's loss, for an algorithm whose rows are its batches.
  Metrics custom_step(Step& step, const CustomLoss& loss) const;
  Metrics custom_evaluate(const Task& task, const CustomLoss& loss, const World& world) const;

  /// Adds the metrics that are functions of an evaluation's totals.
  virtual Metrics with_derived_metrics(Metrics totals) const { return totals; }

  /// Its own loss and metrics on one batch, which a custom loss may build on.
  virtual Metrics batch_loss(ModelRunner& /*runner*/, const std::vector<Example>& /*batch*/, Mode /*mode*/) {
    fail("This trainer's loss needs a rollout.");
  }

  /// The state that a step changes before it updates any weights: counters, and a rollout that is still in
  /// use. It is small, so it can be saved before each step and restored if the step fails.
  virtual void serialize_progress(const Archive& /*archive*/) {}

  /// The rest of its state: the optimizers, and the models other than the policy.
  virtual void serialize_tensors(const Archive& archive);

  /// Only the trained weights that the policy's own files lack: a value head, a critic or a reward model.
  void serialize_extra_weights(const Archive& archive) const;

 protected:
  explicit Algorithm(TrainingOptions options) : training_options_(std::move(options)) {}

  /// The policy must be added first.
  const TrainedModel& add_trained_model(TrainedModel trained);

 private:
  TrainingOptions training_options_;
  std::deque<TrainedModel> trained_models_;
};

/// Makes `to` continue from the position of `from`. They are the same algorithm with different options.
void copy_progress(Algorithm& from, Algorithm& to);

/// Combines the metrics of an evaluation's batches into those of the whole dataset.
class EvaluationMetrics {
 public:
  /// A metric is a mean over the batch's `rows`, unless `counts` says how many tokens it is a mean over, or
  /// its name says that it is a minimum or a maximum.
  void add(const Metrics& metrics, size_t rows, const Metrics& counts = {});

  /// Throws if there were no rows.
  Metrics totals() const;

 private:
  MetricMeans means_;
  Metrics extremes_;
  size_t rows_ = 0;
};

}  // namespace burnish
