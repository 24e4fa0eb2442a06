#pragma once

#include "burnish/sparse/clicks/model.h"
#include "burnish/sparse/clicks/passes.h"
#include "burnish/sparse/saving.h"

namespace burnish::sparse {

/// What the loop leaves to its caller, who names the folders. All ranks get each call at the same step.
struct ClickObserver {
  /// Before each step. If it is true on any rank, all save after that step, and stop.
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

  /// Goes on from `step()`. Returns whether it reached the end, which it leaves the caller to save. At a
  /// fault in the data it saves, then throws.
  bool train(const ClickDataset& dataset, const ClickObserver& observer);

  /// `auc`, `logloss` and `examples`. It changes nothing.
  Metrics evaluate(const ClickDataset& dataset);

  /// Every rank gets each batch's probabilities, on the host and in the dataset's order.
  void predict(const ClickDataset& dataset, const std::function<void(const Tensor&)>& take);

  /// A `kind` of checkpoint holds all that a run needs to go on. The others are those of `export_table`.
  void save(const std::string& kind, Destination destination);

  /// Takes the weights of anything that `save` wrote. With `resumes`, also a checkpoint's place in its run.
  void load(const std::filesystem::path& folder, bool resumes);

  /// The next `train` starts a new run from the present weights.
  void rewind();

  Table& table() { return table_; }
  const ClickModel& model() const { return model_; }
  int64_t step() const { return step_; }

  /// `train_loss` and `examples`, over the whole run.
  Metrics totals() const;

 private:
  ClickFeed feed(const ClickDataset& dataset, bool training) const;
  bool learn(const ClickStep& step, bool wants_stop);
  /// For work between steps, which throws on all ranks or none.
  void save_if_it_fails(const ClickObserver& observer, bool has_news, const std::function<void()>& work);
  void end_step(const ClickBatch& batch, bool is_last, const ClickObserver& observer);
  void log(const ClickObserver& observer);
  void score(const ClickDataset& dataset, const std::function<void(const Tensor&, const ClickBatch&)>& take);
  void carry_run(const Archive& archive);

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
