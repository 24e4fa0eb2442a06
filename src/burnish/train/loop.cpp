#include "burnish/train/loop.h"

#include <cmath>

#include "burnish/core/numbers.h"
#include "burnish/train/throughput.h"

namespace burnish {
namespace {

constexpr int64_t most_skipped_in_a_row = 5;

int64_t interval_steps(double interval, int64_t max_steps) {
  return static_cast<int64_t>(interval < 1 ? std::ceil(interval * static_cast<double>(max_steps)) : interval);
}

bool falls_due(const std::string& strategy, int64_t interval, int64_t step) {
  return strategy == "steps" && step % interval == 0;
}

/// A stream counts as one epoch of `max_steps`.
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

class Loop {
 public:
  Loop(Algorithm& algorithm, Dataset& dataset, const Limits& limits, const Observer& observer)
      : algorithm_(algorithm),
        options_(algorithm.options()),
        model_(*algorithm.memory_needs().models.front()),
        cadence_(algorithm.cadence()),
        epoch_batches_(epoch_batches(cadence_, options_, dataset.size())),
        progress_(first_progress()),
        schedule_(make_schedule(options_.schedule, progress_.max_steps)),
        observer_(observer),
        feed_(dataset, cadence_.order),
        gemm_rate_(measure_gemm_rate(model_, limits.micro_batch_tokens)),
        meter_(model_.device(), /*tracing=*/options_.profile_path.has_value()),
        runner_(limits, meter_) {}

  Metrics run() {
    algorithm_.start();
    notify(Event::train_begin);
    progress_.should_evaluate = progress_.should_evaluate || options_.eval_on_start;
    do_what_is_due();
    for (int64_t epoch = 0; epoch < progress_.epochs && !progress_.should_training_stop; ++epoch)
      run_epoch(epoch);
    if (options_.profile_path) meter_.write_trace(*options_.profile_path);
    const Metrics totals = summary();
    notify(Event::train_end, totals);
    return totals;
  }

 private:
  Progress first_progress() const {
    const int64_t epoch_steps = divide_up(epoch_batches_, cadence_.batches_per_step);
    const int64_t steps =
        options_.max_steps > 0
            ? options_.max_steps
            : static_cast<int64_t>(std::ceil(options_.num_train_epochs * static_cast<double>(epoch_steps)));
    return {.max_steps = steps,
            .epochs = divide_up(steps, epoch_steps),
            .logging_steps = interval_steps(options_.logging_steps, steps),
            .eval_steps = interval_steps(options_.eval_steps.value_or(options_.logging_steps), steps),
            .save_steps = interval_steps(options_.save_steps, steps)};
  }

  std::optional<double> notify(Event event, const Metrics& metrics = {}) {
    return observer_ ? observer_(event, progress_, metrics) : std::nullopt;
  }

  void run_epoch(int64_t epoch) {
    progress_.should_epoch_stop = false;
    notify(Event::epoch_begin);
    for (int64_t done = 0;
         done < epoch_batches_ && !progress_.should_epoch_stop && !progress_.should_training_stop;) {
      const int64_t batches = std::min(cadence_.batches_per_step, epoch_batches_ - done);
      const Metrics metrics = run_step(batches);
      done += batches;
      progress_.epoch =
          static_cast<double>(epoch) + static_cast<double>(done) / static_cast<double>(epoch_batches_);
      mark_due_by_step();
      notify(Event::step_end, metrics);
      do_what_is_due();
    }
    if (progress_.should_epoch_stop) feed_.end_epoch();
    progress_.should_log = options_.logging_strategy == "epoch";
    progress_.should_evaluate = options_.eval_strategy == "epoch" && progress_.epoch >= options_.eval_delay;
    progress_.should_save = options_.save_strategy == "epoch";
    notify(Event::epoch_end);
    do_what_is_due();
  }

  Metrics run_step(int64_t batches) {
    const double factor = schedule_.factor(progress_.step);
    progress_.learning_rate = factor * options_.schedule.learning_rate;
    notify(Event::step_begin);
    runner_.set_dropout_key(derive_key(purpose_key(options_.seed, Purpose::dropout), progress_.step));
    const double start_seconds = meter_.seconds();
    const double start_flops = meter_.flops();
    Metrics metrics = algorithm_.step(
        {runner_, feed_, progress_.step + 1, batches, factor, [this](Event event) { notify(event); }});
    const double seconds = meter_.seconds() - start_seconds;

    ++progress_.step;
    progress_.tokens += static_cast<int64_t>(metrics.at("num_tokens"));
    batches_done_ += batches;
    count_if_skipped(metrics);
    metrics.merge(meter_.take_phases());
    metrics["step_time"] = seconds;
    metrics["tokens_per_second"] = metrics.at("num_tokens") / seconds;
    metrics["gemm_share"] = (meter_.flops() - start_flops) / seconds / gemm_rate_;
    since_log_.add(metrics);
    whole_run_.add(metrics);

    // As in transformers, a log has the last value of these and not the mean.
    latest_ = {{"num_tokens", progress_.tokens}, {"learning_rate", progress_.learning_rate}};
    if (metrics.contains("grad_norm")) latest_["grad_norm"] = metrics["grad_norm"];
    if (skipped_ > 0) latest_["skipped_steps"] = static_cast<double>(skipped_);
    return with_latest(metrics);
  }

  /// The optimizer makes no update from a gradient that is not finite.
  void count_if_skipped(Metrics& metrics) {
    if (std::isfinite(metrics.at("grad_norm"))) {
      skipped_in_a_row_ = 0;
      return;
    }
    ++skipped_;
    require(++skipped_in_a_row_ < most_skipped_in_a_row,
            "The gradient was not finite in {} steps in a row, up to step {}, and none of them changed the "
            "weights. "
            "Lower learning_rate, or set bf16 to false.",
            most_skipped_in_a_row, progress_.step);
    std::erase_if(metrics, [](const auto& metric) { return !std::isfinite(metric.second); });
  }

  Metrics with_latest(const Metrics& metrics) const {
    Metrics all = latest_;
    all.insert(metrics.begin(), metrics.end());
    return all;
  }

  void mark_due_by_step() {
    const int64_t step = progress_.step;
    const bool is_last = step >= progress_.max_steps;
    progress_.should_log |= (step == 1 && options_.logging_first_step) ||
                            falls_due(options_.logging_strategy, progress_.logging_steps, step);
    progress_.should_evaluate |= static_cast<double>(step) >= options_.eval_delay &&
                                 falls_due(options_.eval_strategy, is_last ? 1 : progress_.eval_steps, step);
    progress_.should_save |= falls_due(options_.save_strategy, is_last ? 1 : progress_.save_steps, step);
    progress_.should_training_stop |= is_last;
  }

  void do_what_is_due() {
    if (std::exchange(progress_.should_log, false)) {
      Metrics means = std::exchange(since_log_, {}).means();
      if (!means.empty()) {
        means["tokens_per_second"] = means.at("num_tokens") / means.at("step_time");
        notify(Event::log, with_latest(means));
      }
    }
    if (std::exchange(progress_.should_evaluate, false)) {
      const std::optional<double> watched = notify(Event::evaluate);
      if (watched && schedule_.observe && progress_.step > 0) schedule_.observe(*watched);
    }
    if (std::exchange(progress_.should_save, false)) notify(Event::save);
  }

  Metrics summary() const {
    const double seconds = meter_.seconds();
    const auto rows =
        static_cast<double>(batches_done_ * cadence_.rows) / static_cast<double>(cadence_.batches);
    return {{"train_loss", whole_run_.means()["loss"]},
            {"train_runtime", seconds},
            {"train_samples_per_second", rows / seconds},
            {"train_steps_per_second", static_cast<double>(progress_.step) / seconds},
            {"total_flos", meter_.flops()}};
  }

  Algorithm& algorithm_;
  const TrainingOptions& options_;
  const Model& model_;
  Cadence cadence_;
  int64_t epoch_batches_;
  Progress progress_;
  Schedule schedule_;
  const Observer& observer_;
  Feed feed_;
  double gemm_rate_;
  Meter meter_;
  Runner runner_;
  MetricMeans since_log_;
  MetricMeans whole_run_;
  Metrics latest_;
  int64_t batches_done_ = 0;
  int64_t skipped_ = 0;
  int64_t skipped_in_a_row_ = 0;
};

}  // namespace

Metrics run_loop(Algorithm& algorithm, Dataset& dataset, const Limits& limits, const Observer& observer) {
  return Loop(algorithm, dataset, limits, observer).run();
}

}  // namespace burnish
