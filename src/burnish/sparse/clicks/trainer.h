#pragma once

#include "burnish/sparse/checkpoint.h"
#include "burnish/sparse/clicks/data_loader.h"
#include "burnish/sparse/clicks/model.h"

namespace burnish::sparse {

/// Callbacks for the work that the training loop leaves to its caller, such as choosing folders. Every rank
/// gets each call at the same step.
struct ClickObserver {
  /// Called before each step. If it returns true on any rank, all ranks save after that step and stop.
  std::function<bool()> wants_stop = [] { return false; };
  std::function<void(const Metrics&)> log = [](const Metrics&) {};
  std::function<void()> evaluate = [] {};
  std::function<void()> save = [] {};
  std::function<void(const std::string& kind)> export_rows = [](const std::string&) {};
};

/// Trains a click model. The table is sharded by key, and the dense part is data-parallel.
class ClickTrainer {
 public:
  ClickTrainer(const ClickOptions& options, at::Device device, const World& world = {});

  /// Trains from `step()` onwards. Returns true if training finished, and the caller then saves the result.
  /// On an error in the data it saves a checkpoint before it throws.
  bool train(const ClickDataset& dataset, const ClickObserver& observer);

  /// Returns `auc`, `logloss` and `examples`. It does not change the model or the table.
  Metrics evaluate(const ClickDataset& dataset);

  /// Calls `take` on every rank with each batch's probabilities, on the host and in the dataset's order.
  void predict(const ClickDataset& dataset, const std::function<void(const Tensor&)>& take);

  /// If `kind` is "checkpoint", saves everything needed to resume. The other kinds are those of
  /// `export_table`.
  void save(const std::string& kind, Destination destination);

  /// Loads the weights from any folder that `save` wrote. If `resumes` is true, it also restores the step and
  /// the position in the data.
  void load(const std::filesystem::path& folder, bool resumes);

  /// Resets the step and the position in the data, so that the next `train` starts a new run from the current
  /// weights.
  void rewind();

  Table& table() { return table_; }
  const ClickModel& model() const { return model_; }
  int64_t step() const { return step_; }

  /// Returns `train_loss` and `examples` over the whole run.
  Metrics totals() const;

 private:
  ClickDataLoader make_loader(const ClickDataset& dataset, bool training) const;
  bool train_step(const ClickStep& step, bool wants_stop);
  /// Runs `work` between steps. If it throws and `has_progress` is true, this saves a checkpoint first.
  /// `work` must throw on all ranks or on none.
  void save_if_it_fails(const ClickObserver& observer, bool has_progress, const std::function<void()>& work);
  void end_step(const ClickBatch& batch, bool is_last, const ClickObserver& observer);
  void log(const ClickObserver& observer);
  void for_each_prediction(const ClickDataset& dataset,
                           const std::function<void(const Tensor&, const ClickBatch&)>& take);
  void serialize_progress(const Archive& archive);

  ClickOptions options_;
  Table table_;
  ClickModel model_;
  int64_t step_ = 0;
  int64_t examples_ = 0;
  DataPosition position_;
  MetricMeans since_log_;
  MetricMeans since_start_;
};

}  // namespace burnish::sparse
