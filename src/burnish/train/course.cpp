#include "burnish/train/course.h"

#include <cmath>

#include "burnish/core/numbers.h"

namespace burnish {
namespace {

int64_t interval_steps(double interval, int64_t max_steps) {
  return static_cast<int64_t>(interval < 1 ? std::ceil(interval * static_cast<double>(max_steps)) : interval);
}

bool falls_due(const std::string& strategy, int64_t interval, int64_t step) {
  return strategy == "steps" && step % interval == 0;
}

int64_t epoch_batches(const Cadence& cadence, const TrainingOptions& options, std::optional<int64_t> rows) {
  if (!rows) {
    require(options.max_steps > 0, "A streamed dataset has no length, so max_steps must be set.");
    return options.max_steps * cadence.batches_per_step;
  }
  require(*rows > 0, "The training data has no rows.");
  const int64_t draws = cadence.keeps_remainder ? divide_up(*rows, cadence.rows) : *rows / cadence.rows;
  require(draws > 0,
          "A batch needs {} rows, and the training data has only {}. Lower the batch size, or add rows.",
          cadence.rows, *rows);
  return draws * cadence.batches;
}

}  // namespace

Course::Course(const TrainingOptions& options, const Cadence& cadence, std::optional<int64_t> rows)

    : options_(options),
      cadence_(cadence),
      rows_(rows),
      epoch_batches_(epoch_batches(cadence, options, rows)) {
  plan_steps();
  progress.should_evaluate = options.eval_on_start;
}

void Course::plan_steps() {
  const int64_t epoch_steps = divide_up(epoch_batches_, cadence_.batches_per_step);
  const double by_epochs = std::ceil(options_.num_train_epochs * static_cast<double>(epoch_steps));
  const int64_t steps =
      options_.max_steps > 0 ? options_.max_steps : static_cast<int64_t>(by_epochs) + extra_steps_;
  progress.max_steps = steps;
  progress.epochs = divide_up(steps - extra_steps_, epoch_steps);
  progress.logging_steps = interval_steps(options_.logging_steps, steps);
  progress.eval_steps = interval_steps(options_.eval_steps.value_or(options_.logging_steps), steps);
  progress.save_steps = interval_steps(options_.save_steps, steps);
}

void Course::set_options(const TrainingOptions& options, const Cadence& cadence) {
  require(cadence.rows == cadence_.rows && cadence.batches == cadence_.batches &&
              cadence.batches_per_step == cadence_.batches_per_step,
          "The shape of a batch cannot change during training.");
  options_ = options;
  plan_steps();
}

bool Course::has_epoch_left() const {
  return is_in_epoch_ || (epoch_ < progress.epochs && !progress.should_training_stop);
}

bool Course::has_step_left_in_epoch() const {
  return batches_in_epoch_ < epoch_batches_ && !progress.should_epoch_stop && !progress.should_training_stop;
}

int64_t Course::next_step_batches() const {
  return std::min(cadence_.batches_per_step, epoch_batches_ - batches_in_epoch_);
}

double Course::rows_done() const {
  return static_cast<double>(batches_done_ * cadence_.rows) / static_cast<double>(cadence_.batches);
}

void Course::begin_epoch() {
  is_in_epoch_ = true;
}

void Course::end_step(int64_t tokens) {
  batches_done_ += next_step_batches();
  batches_in_epoch_ += next_step_batches();
  progress.tokens += tokens;
  progress.epoch = static_cast<double>(epoch_) +
                   static_cast<double>(batches_in_epoch_) / static_cast<double>(epoch_batches_);

  const int64_t step = ++progress.step;
  const bool is_last = step >= progress.max_steps;
  progress.should_log |= (step == 1 && options_.logging_first_step) ||
                         falls_due(options_.logging_strategy, progress.logging_steps, step);
  progress.should_evaluate |= static_cast<double>(step) >= options_.eval_delay &&
                              falls_due(options_.eval_strategy, is_last ? 1 : progress.eval_steps, step);
  progress.should_save |= falls_due(options_.save_strategy, is_last ? 1 : progress.save_steps, step);
  progress.should_training_stop |= is_last;
}

void Course::end_epoch() {
  is_in_epoch_ = false;
  // A run that stops inside an epoch keeps its place there, in case it is resumed for more steps.
  if (std::exchange(progress.should_epoch_stop, false) || batches_in_epoch_ >= epoch_batches_) {
    ++epoch_;
    batches_in_epoch_ = 0;
  }
  progress.should_log = options_.logging_strategy == "epoch";
  progress.should_evaluate = options_.eval_strategy == "epoch" && progress.epoch >= options_.eval_delay;
  progress.should_save = options_.save_strategy == "epoch";
}

void Course::carry(const Archive& archive) {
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
  if (!archive.is_loading() || archive.has("cadence")) carry_cadence(archive);
  if (archive.is_loading()) progress.should_training_stop = progress.step >= progress.max_steps;
}

void Course::carry_cadence(const Archive& archive) {
  const std::array now{cadence_.rows, cadence_.batches, cadence_.batches_per_step};
  std::array then = now;
  archive.value("cadence", then);
  archive.value("extra_steps", extra_steps_);
  if (then != now) {
    const auto [rows, batches, batches_per_step] = then;
    batches_done_ = batches_done_ * rows * cadence_.batches / (batches * cadence_.rows);
    if (rows_) {
      const int64_t left = std::max<int64_t>(*rows_ - divide_up(batches_in_epoch_, batches) * rows, 0);
      const int64_t draws = cadence_.keeps_remainder ? divide_up(left, cadence_.rows) : left / cadence_.rows;
      batches_in_epoch_ = epoch_batches_ - draws * cadence_.batches;
    } else {
      batches_in_epoch_ = progress.step * cadence_.batches_per_step;
    }
    const auto steps_of = [&](int64_t count) { return divide_up(count, cadence_.batches_per_step); };
    extra_steps_ = progress.step + steps_of(epoch_batches_ - batches_in_epoch_) -
                   (epoch_ + 1) * steps_of(epoch_batches_);
  }
  if (archive.is_loading()) plan_steps();
}

}  // namespace burnish
