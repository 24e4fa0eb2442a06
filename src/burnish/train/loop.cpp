#include "burnish/train/loop.h"

#include "burnish/core/device.h"
#include "burnish/core/file.h"
#include "burnish/ops/matmul.h"

namespace burnish {
namespace {

constexpr int64_t max_skipped_in_a_row = 5;

/// Measures the device's FLOP/s on the largest matrix of the model's layers, for the `gemm_share` metric.
double measure_gemm_rate(const Model& model, int64_t rows) {
  // More rows would be no faster, and might not fit.
  rows = std::min<int64_t>(rows, model.device().is_cpu() ? 1024 : 16384);
  const auto filled = [&](int64_t height, int64_t width) {
    return at::full({height, width}, 0.1, at::device(model.device()).dtype(model.weights().dtype()));
  };
  const auto [outputs, inputs] = model.max_layer_sizes().largest_matrix;
  const Tensor input = filled(rows, inputs);
  const Tensor weight = filled(outputs, inputs);
  const Tensor output = filled(rows, outputs);
  double best_seconds = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < 4; ++trial) {
    synchronize(model.device());
    const Profiler clock(model.device());
    ops::linear(model.backend(), input, weight, {}, output);
    synchronize(model.device());
    best_seconds = std::min(best_seconds, clock.seconds());
  }
  return 2.0 * static_cast<double>(rows * weight.numel()) / best_seconds;
}

}  // namespace

TrainingLoop::TrainingLoop(Algorithm& algorithm, const Task& task, MemoryPlan& plan, const Mesh& mesh,
                           Observer observer, CustomLoss custom_loss)
    : algorithm_(&algorithm),
      world_(mesh.world),
      observer_(synchronized_observer(std::move(observer), mesh.world)),
      custom_loss_(std::move(custom_loss)),
      flow_(options(), algorithm.batch_shape(), task.dataset.size()),
      lr_scheduler_(make_lr_scheduler(options().schedule, flow_.progress.max_steps)),
      loader_(task.dataset, algorithm.batch_shape().order),
      task_(task),
      gemm_rate_(measure_gemm_rate(algorithm.policy(), plan.limits.micro_batch_tokens)),
      state_bytes_(plan.state.total()),
      profiler_(algorithm.policy().device(), /*tracing=*/options().profile_path.has_value()),
      runner_(plan.limits, profiler_, mesh) {
  world_.run_synchronized("starting to train", [&] { algorithm_->start(); });
  // The ranks have just synchronised, so their traces start at the same time.
  profiler_.restart();
}

Metrics TrainingLoop::run() {
  notify(Event::train_begin);
  try {
    maybe_log_evaluate_save();
    while (flow_.has_epoch_left()) run_epoch();
  } catch (const std::exception& error) {
    if (world_.report_failure(error.what()) && can_be_saved_ && flow_.progress.step > 0) notify(Event::fault);
    throw;
  }
  if (options().profile_path) write_trace(*options().profile_path);
  Metrics totals = summary();
  notify(Event::train_end, totals);
  return totals;
}

void TrainingLoop::set_algorithm(Algorithm& algorithm) {
  flow_.set_options(algorithm.options(), algorithm.batch_shape());
  copy_progress(*algorithm_, algorithm);
  // It refers to the earlier algorithm's options and model.
  runner_.session().reset();
  algorithm_ = &algorithm;
  const LrScheduler earlier =
      std::exchange(lr_scheduler_, make_lr_scheduler(options().schedule, flow_.progress.max_steps));
  if (lr_scheduler_.plateau && earlier.plateau) lr_scheduler_.plateau->state = earlier.plateau->state;
}

std::optional<double> TrainingLoop::notify(Event event, const Metrics& metrics) {
  return observer_ ? observer_(event, flow_.progress, metrics) : std::nullopt;
}

void TrainingLoop::write_trace(const std::filesystem::path& file) const {
  constexpr std::string_view operation = "writing the trace";
  const std::vector<std::string> traces =
      world_.all().gather(profiler_.trace(world_.rank()).dump(), operation);
  world_.run_synchronized(operation, [&] {
    if (world_.rank() > 0) return;
    Json events = Json::array();
    for (const std::string& trace : traces) {
      for (Json& event : parse_json(trace)) events.push_back(std::move(event));
    }
    replace_file(file, [&](std::ostream& stream) { stream << Json{{"traceEvents", events}}; });
  });
}

void TrainingLoop::run_epoch() {
  flow_.begin_epoch();
  notify(Event::epoch_begin);
  while (flow_.has_step_left_in_epoch()) {
    run_step();
    maybe_log_evaluate_save();
  }
  if (flow_.progress.should_epoch_stop) loader_.end_epoch();
  flow_.end_epoch();
  notify(Event::epoch_end);
  maybe_log_evaluate_save();
}

void TrainingLoop::run_step() {
  const double start_seconds = profiler_.seconds();
  const double start_flops = profiler_.flops();
  Metrics metrics = try_step();
  const double seconds = profiler_.seconds() - start_seconds;
  flow_.end_step(static_cast<int64_t>(metrics.at("num_tokens")));

  metrics.merge(profiler_.take_phases());
  metrics["step_time"] = seconds;
  metrics["tokens_per_second"] = metrics.at("num_tokens") / seconds;
  const double flops =
      world_.all().reduce<double>({profiler_.flops() - start_flops}, "ending a step", Reduction::sum).front();
  flops_ += flops;
  if (!custom_loss_)
    metrics["gemm_share"] = flops / seconds / gemm_rate_ / static_cast<double>(world_.size());
  std::erase_if(metrics, [](const auto& metric) { return !std::isfinite(metric.second); });
  since_log_.add(metrics);
  whole_run_.add(metrics);

  // As in transformers, a log has the last value of these and not the mean.
  latest_ = {{"num_tokens", flow_.progress.tokens},
             {"learning_rate", flow_.progress.learning_rate},
             {"state_bytes", state_bytes_}};
  for (const char* name : {"grad_norm", "loss_scale"}) {
    if (metrics.contains(name)) latest_[name] = metrics[name];
  }
  if (skipped_ > 0) latest_["skipped_steps"] = static_cast<double>(skipped_);
  notify(Event::step_end, with_latest(metrics));
  if (skipped_in_a_row_ < max_skipped_in_a_row) return;
  skipped_in_a_row_ = 0;
  fail(
      "The loss or the gradient was not finite in {} steps in a row, up to step {}, and the weights are the "
      "last good ones. Lower learning_rate, or set {} to false.",
      max_skipped_in_a_row, flow_.progress.step,
      algorithm_->policy().weights().dtype() == at::kHalf ? "fp16" : "bf16");
}

Metrics TrainingLoop::try_step() {
  Progress& progress = flow_.progress;
  notify(Event::step_begin);
  const double factor = lr_scheduler_.factor(progress.step);
  progress.learning_rate = factor * options().schedule.learning_rate;
  runner_.set_dropout_key(derive_key(purpose_key(options().seed, Purpose::dropout), progress.step));
  StateDict before;
  serialize_progress(Archive::saving(before));
  Step step{
      runner_, loader_, task_, progress.step + 1, flow_.next_step_batches(), factor, [this](Event event) {
        notify(event);
      }};
  try {
    Metrics metrics = custom_loss_ ? algorithm_->custom_step(step, custom_loss_) : algorithm_->step(step);
    if (step.loss_scale) metrics["loss_scale"] = *step.loss_scale;
    skipped_ += step.has_skipped ? 1 : 0;
    skipped_in_a_row_ = step.has_skipped ? skipped_in_a_row_ + 1 : 0;
    return metrics;
  } catch (const std::exception&) {
    can_be_saved_ = !step.has_updated;
    serialize_progress(Archive::loading(before));
    throw;
  }
}

void TrainingLoop::maybe_log_evaluate_save() {
  Progress& progress = flow_.progress;
  // The steps since the last log would otherwise never be logged.
  progress.should_log |= progress.should_training_stop && options().logging_strategy == "steps";
  if (std::exchange(progress.should_log, false)) {
    Metrics means = std::exchange(since_log_, {}).means();
    if (!means.empty()) {
      means["tokens_per_second"] = means.at("num_tokens") / means.at("step_time");
      notify(Event::log, with_latest(means));
    }
  }
  if (progress.should_evaluate) {
    const std::optional<double> plateau_metric = notify(Event::evaluate);
    progress.should_evaluate = false;
    if (plateau_metric && lr_scheduler_.plateau && progress.step > 0)
      lr_scheduler_.plateau->observe(*plateau_metric);
  }
  if (std::exchange(progress.should_save, false)) {
    // If saving fails, there is no use in trying again as the run stops.
    can_be_saved_ = false;
    notify(Event::save);
    can_be_saved_ = true;
  }
}

Metrics TrainingLoop::with_latest(const Metrics& metrics) const {
  Metrics all = latest_;
  all.insert(metrics.begin(), metrics.end());
  return all;
}

Metrics TrainingLoop::summary() const {
  const double seconds = earlier_seconds_ + profiler_.seconds();
  return {{"train_loss", whole_run_.means()["loss"]},
          {"train_runtime", seconds},
          {"train_samples_per_second", flow_.rows_done() / seconds},
          {"train_steps_per_second", static_cast<double>(flow_.progress.step) / seconds},
          {"total_flos", flops_}};
}

void TrainingLoop::serialize_progress(const Archive& archive) {
  loader_.serialize(archive["data"]);
  algorithm_->serialize_progress(archive);
}

void TrainingLoop::serialize(const Archive& archive) {
  serialize_progress(archive);
  algorithm_->serialize_tensors(archive);
  flow_.serialize(archive["course"]);  // Stored checkpoints have the counters under this key.
  if (archive.is_loading()) lr_scheduler_ = make_lr_scheduler(options().schedule, flow_.progress.max_steps);
  if (lr_scheduler_.plateau) lr_scheduler_.plateau->serialize(archive["plateau"]);

  const Archive logs = archive["logs"];
  since_log_.serialize(logs["since_log"]);
  whole_run_.serialize(logs["whole_run"]);
  logs.value("latest", latest_);
  logs.value("skipped", skipped_);
  logs.value("skipped_in_a_row", skipped_in_a_row_);
  double seconds = earlier_seconds_ + profiler_.seconds();
  logs.value("seconds", archive.is_loading() ? earlier_seconds_ : seconds);
  logs.value("flops", flops_);
}

}  // namespace burnish
