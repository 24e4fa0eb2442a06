#include "burnish/train/training_flow.h"

#include <cmath>

#include "burnish/core/numbers.h"

namespace burnish {
namespace {

int64_t interval_steps(double interval, int64_t max_steps) {
  return static_cast<int64_t>(interval < 1 ? std::ceil(interval * static_cast<double>(max_steps)) : interval);
}

bool is_due(const std::string& strategy, int64_t interval, int64_t step) {
  return strategy == "steps" && step % interval == 0;
}

int64_t epoch_batches(const BatchShape& shape, const TrainingOptions& options, std::optional<int64_t> rows) {
  if (!rows) {
    require(options.max_steps > 0, "A streamed dataset has no length, so max_steps must be set.");
    return options.max_steps * shape.batches_per_step;
  }
  require(*rows > 0, "The training data has no rows.");
  const int64_t loads = shape.keeps_remainder ? divide_up(*rows, shape.rows) : *rows / shape.rows;
  require(loads > 0,
          "A batch needs {} rows, and the training data has only {}. Lower the batch size, or add rows.",
          shape.rows, *rows);
  return loads * shape.batches;
}

}  // namespace

TrainingFlow::TrainingFlow(const TrainingOptions& options, const BatchShape& shape,
                           std::optional<int64_t> rows)

    : options_(options), shape_(shape), rows_(rows), epoch_batches_(epoch_batches(shape, options, rows)) {
  plan_steps();
  progress.should_evaluate = options.eval_on_start;
}

void TrainingFlow::plan_steps() {
  const int64_t epoch_steps = divide_up(epoch_batches_, shape_.batches_per_step);
  const double by_epochs = std::ceil(options_.num_train_epochs * static_cast<double>(epoch_steps));
  const int64_t steps =
      options_.max_steps > 0 ? options_.max_steps : static_cast<int64_t>(by_epochs) + extra_steps_;
  progress.max_steps = steps;
  progress.epochs = divide_up(steps - extra_steps_, epoch_steps);
  progress.logging_steps = interval_steps(options_.logging_steps, steps);
  progress.eval_steps = interval_steps(options_.eval_steps.value_or(options_.logging_steps), steps);
  progress.save_steps = interval_steps(options_.save_steps, steps);
}

void TrainingFlow::set_options(const TrainingOptions& options, const BatchShape& shape) {
  require(shape.rows == shape_.rows && shape.batches == shape_.batches &&
              shape.batches_per_step == shape_.batches_per_step,
          "The shape of a batch cannot change during training.");
  options_ = options;
  plan_steps();
}

bool TrainingFlow::has_epoch_left() const {
  return is_in_epoch_ || (epoch_ < progress.epochs && !progress.should_training_stop);
}

bool TrainingFlow::has_step_left_in_epoch() const {
  return batches_in_epoch_ < epoch_batches_ && !progress.should_epoch_stop && !progress.should_training_stop;
}

int64_t TrainingFlow::next_step_batches() const {
  return std::min(shape_.batches_per_step, epoch_batches_ - batches_in_epoch_);
}

double TrainingFlow::rows_done() const {
  return static_cast<double>(batches_done_ * shape_.rows) / static_cast<double>(shape_.batches);
}

void TrainingFlow::begin_epoch() {
  is_in_epoch_ = true;
}

void TrainingFlow::end_step(int64_t tokens) {
  batches_done_ += next_step_batches();
  batches_in_epoch_ += next_step_batches();
  progress.tokens += tokens;
  progress.epoch = static_cast<double>(epoch_) +
                   static_cast<double>(batches_in_epoch_) / static_cast<double>(epoch_batches_);

  const int64_t step = ++progress.step;
  const bool is_last = step >= progress.max_steps;
  progress.should_log |= (step == 1 && options_.logging_first_step) ||
                         is_due(options_.logging_strategy, progress.logging_steps, step);
  progress.should_evaluate |= static_cast<double>(step) >= options_.eval_delay &&
                              is_due(options_.eval_strategy, is_last ? 1 : progress.eval_steps, step);
  progress.should_save |= is_due(options_.save_strategy, is_last ? 1 : progress.save_steps, step);
  progress.should_training_stop |= is_last;
}

void TrainingFlow::end_epoch() {
  is_in_epoch_ = false;
  // A run that stops inside an epoch keeps its position, in case it is resumed for more steps.
  if (std::exchange(progress.should_epoch_stop, false) || batches_in_epoch_ >= epoch_batches_) {
    ++epoch_;
    batches_in_epoch_ = 0;
  }
  progress.should_log = options_.logging_strategy == "epoch";
  progress.should_evaluate = options_.eval_strategy == "epoch" && progress.epoch >= options_.eval_delay;
  progress.should_save = options_.save_strategy == "epoch";
}

void TrainingFlow::serialize(const Archive& archive) {
  archive.value("step", progress.step);
  archive.value("tokens", progress.tokens);
  archive.value("epochs_done", progress.epoch);
  archive.value("should_log", progress.should_log);
  archive.value("should_evaluate", progress.should_evaluate);
  archive.value("should_epoch_stop", progress.should_epoch_stop);
  archive.value("epoch", epoch_);
  archive.value("batches_in_epoch", batches_in_epoch_);
  archive.value("batches_done", batches_done_);
  archive.value("is_in_epoch", is_in_epoch_);
  if (!archive.is_loading() || archive.has("cadence")) serialize_shape(archive);
  if (archive.is_loading()) progress.should_training_stop = progress.step >= progress.max_steps;
}

void TrainingFlow::serialize_shape(const Archive& archive) {
  const std::array current{shape_.rows, shape_.batches, shape_.batches_per_step};
  std::array saved = current;
  archive.value("cadence", saved);
  archive.value("extra_steps", extra_steps_);
  if (saved != current) {
    const auto [rows, batches, batches_per_step] = saved;
    batches_done_ = batches_done_ * rows * shape_.batches / (batches * shape_.rows);
    if (rows_) {
      const int64_t left = std::max<int64_t>(*rows_ - divide_up(batches_in_epoch_, batches) * rows, 0);
      const int64_t loads = shape_.keeps_remainder ? divide_up(left, shape_.rows) : left / shape_.rows;
      batches_in_epoch_ = epoch_batches_ - loads * shape_.batches;
    } else {
      batches_in_epoch_ = progress.step * shape_.batches_per_step;
    }
    const auto steps_of = [&](int64_t count) { return divide_up(count, shape_.batches_per_step); };
    extra_steps_ = progress.step + steps_of(epoch_batches_ - batches_in_epoch_) -
                   (epoch_ + 1) * steps_of(epoch_batches_);
  }
  if (archive.is_loading()) plan_steps();
}

}  // namespace burnish
