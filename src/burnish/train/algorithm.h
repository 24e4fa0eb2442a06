#pragma once

#include "burnish/train/options.h"
#include "burnish/train/progress.h"
#include "burnish/train/runner.h"

namespace burnish {

/// What the loop gives an algorithm for one step.
struct Step {
  Runner& runner;
  Feed& feed;
  int64_t number = 1;   ///< From 1.
  int64_t batches = 1;  ///< Fewer than `Cadence::batches_per_step` at the end of an epoch.
  double learning_rate_factor = 1;
  std::function<void(Event)> notify;
  bool has_updated = false;
  bool has_skipped = false;  ///< An update, for a loss or a gradient that was not finite.

  /// As `Feed::take`.
  std::vector<Example> take(int64_t count, int64_t unit) const {
    const Meter::Span phase = runner.meter().phase("data");
    return feed.take(count, unit);
  }

  /// Steps the policy's optimizer, and returns the gradient's norm.
  double update(Optimizer& optimizer, double loss) {
    notify(Event::pre_optimizer_step);
    const double norm = update_quietly(optimizer, loss);
    notify(Event::optimizer_step);
    return norm;
  }

  /// The same for a critic or a reward model, of which observers hear nothing. `factor` replaces the
  /// schedule's.
  double update_quietly(Optimizer& optimizer, double loss, std::optional<double> factor = {}) {
    const Meter::Span phase = runner.meter().phase("optimize");
    has_updated = true;
    const double norm = optimizer.step(factor.value_or(learning_rate_factor), loss, runner.mesh());
    has_skipped |= std::isnan(norm);
    return norm;
  }
};

/// How an algorithm goes through its data: each `rows` rows make `batches` batches.
struct Cadence {
  int64_t rows = 1;
  int64_t batches = 1;
  bool keeps_remainder = false;  ///< Whether an epoch's last, fewer rows are used.
  int64_t batches_per_step = 1;
  int64_t evaluation_rows = 1;
  RowOrder order;
};

/// One trainer's own part: what a step does with its rows.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  virtual const TrainingOptions& options() const = 0;
  virtual const Model& policy() const = 0;
  virtual Cadence cadence() const = 0;
  virtual MemoryNeeds memory_needs() const = 0;

  /// Shows it a dataset before any training, in case it must know what the untrained model makes of that.
  virtual void prepare(Runner& /*runner*/, Dataset& /*dataset*/) {}

  /// Readies the optimizers, and resets the position in the data and in a rollout.
  virtual void start() = 0;

  /// What a step changes before any weights: counters, and a rollout that is still in use.
  virtual void carry_position(const Archive& /*archive*/) {}

  /// The rest of its state: optimizers, and models other than the policy.
  virtual void carry_tensors(const Archive& archive) = 0;

  /// Of that, only the weights of a critic or a reward model that trains beside the policy.
  virtual void carry_other_weights(const Archive& /*archive*/) {}

  /// The metrics include `loss`, `grad_norm` and this step's `num_tokens`.
  virtual Metrics step(Step& step) = 0;

  /// The metrics of a whole dataset.
  virtual Metrics evaluate(Runner& runner, Dataset& dataset) = 0;
};

/// Makes `to` go on from where `from` stands. They are one algorithm under different options.
inline void copy_position(Algorithm& from, Algorithm& to) {
  Archived position;
  from.carry_position(Archive::saving(position));
  to.carry_position(Archive::loading(position));
}

}  // namespace burnish
