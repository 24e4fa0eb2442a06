#include "burnish/train/loop.h"

#include "burnish/core/file.h"
#include "burnish/train/throughput.h"

namespace burnish {
namespace {

constexpr int64_t most_skipped_in_a_row = 5;

}  // namespace

Loop::Loop(Algorithm& algorithm, Dataset& dataset, MemoryPlan& plan, const Mesh& mesh, Observer observer)
    : algorithm_(&algorithm),
      world_(mesh.world),
      observer_(observing_together(std::move(observer), mesh.world)),
      course_(options(), algorithm.cadence(), dataset.size()),
      schedule_(make_schedule(options().schedule, course_.progress.max_steps)),
      feed_(dataset, algorithm.cadence().order),
      gemm_rate_(measure_gemm_rate(algorithm.policy(), plan.limits.micro_batch_tokens)),
      state_bytes_(plan.state.total()),
      meter_(algorithm.policy().device(), /*tracing=*/options().profile_path.has_value()),
      runner_(plan.limits, meter_, mesh) {
  world_.together("starting to train", [&] { algorithm_->start(); });
  // The ranks have just met, so their traces share this as their start.
  meter_.restart();
}

Metrics Loop::run() {
  notify(Event::train_begin);
  try {
    do_what_is_due();
    while (course_.has_epoch_left()) run_epoch();
  } catch (const std::exception& error) {
    if (world_.leave(error.what()) && can_be_saved_ && course_.progress.step > 0) notify(Event::fault);
    throw;
  }
  if (options().profile_path) write_trace(*options().profile_path);
  Metrics totals = summary();
  notify(Event::train_end, totals);
  return totals;
}

void Loop::set_algorithm(Algorithm& algorithm) {
  course_.set_options(algorithm.options(), algorithm.cadence());
  copy_position(*algorithm_, algorithm);
  algorithm_ = &algorithm;
  const Schedule earlier =
      std::exchange(schedule_, make_schedule(options().schedule, course_.progress.max_steps));
  if (schedule_.plateau && earlier.plateau) schedule_.plateau->state = earlier.plateau->state;
}

std::optional<double> Loop::notify(Event event, const Metrics& metrics) {
  return observer_ ? observer_(event, course_.progress, metrics) : std::nullopt;
}

void Loop::write_trace(const std::filesystem::path& file) const {
  constexpr std::string_view operation = "writing the trace";
  const std::vector<std::string> traces = world_.all().gather(meter_.trace(world_.rank()).dump(), operation);
  world_.together(operation, [&] {
    if (world_.rank() > 0) return;
    Json events = Json::array();
    for (const std::string& trace : traces) {
      for (Json& event : parse_json(trace)) events.push_back(std::move(event));
    }
    replace_file(file, [&](std::ostream& stream) { stream << Json{{"traceEvents", events}}; });
  });
}

void Loop::run_epoch() {
  course_.begin_epoch();
  notify(Event::epoch_begin);
  while (course_.has_step_left_in_epoch()) {
    run_step();
    do_what_is_due();
  }
  if (course_.progress.should_epoch_stop) feed_.end_epoch();
  course_.end_epoch();
  notify(Event::epoch_end);
  do_what_is_due();
}

void Loop::run_step() {
  const double start_seconds = meter_.seconds();
  const double start_flops = meter_.flops();
  Metrics metrics = take_step();
  const double seconds = meter_.seconds() - start_seconds;
  course_.end_step(static_cast<int64_t>(metrics.at("num_tokens")));

  metrics.merge(meter_.take_phases());
  metrics["step_time"] = seconds;
  metrics["tokens_per_second"] = metrics.at("num_tokens") / seconds;
  const double flops =
      world_.all().reduce<double>({meter_.flops() - start_flops}, "ending a step", Reduction::sum).front();
  flops_ += flops;
  metrics["gemm_share"] = flops / seconds / gemm_rate_ / static_cast<double>(world_.size());
  std::erase_if(metrics, [](const auto& metric) { return !std::isfinite(metric.second); });
  since_log_.add(metrics);
  whole_run_.add(metrics);

  // As in transformers, a log has the last value of these and not the mean.
  latest_ = {{"num_tokens", course_.progress.tokens},
             {"learning_rate", course_.progress.learning_rate},
             {"state_bytes", state_bytes_}};
  if (metrics.contains("grad_norm")) latest_["grad_norm"] = metrics["grad_norm"];
  if (skipped_ > 0) latest_["skipped_steps"] = static_cast<double>(skipped_);
  notify(Event::step_end, with_latest(metrics));
  if (skipped_in_a_row_ < most_skipped_in_a_row) return;
  skipped_in_a_row_ = 0;
  fail(
      "The loss or the gradient was not finite in {} steps in a row, up to step {}, and the weights are the "
      "last good ones. Lower learning_rate, or set bf16 to false.",
      most_skipped_in_a_row, course_.progress.step);
}

Metrics Loop::take_step() {
  Progress& progress = course_.progress;
  notify(Event::step_begin);
  const double factor = schedule_.factor(progress.step);
  progress.learning_rate = factor * options().schedule.learning_rate;
  runner_.set_dropout_key(derive_key(purpose_key(options().seed, Purpose::dropout), progress.step));
  Archived before;
  carry_position(Archive::saving(before));
  Step step{runner_, feed_, progress.step + 1, course_.next_step_batches(), factor, [this](Event event) {
              notify(event);
            }};
  try {
    Metrics metrics = algorithm_->step(step);
    skipped_ += step.has_skipped ? 1 : 0;
    skipped_in_a_row_ = step.has_skipped ? skipped_in_a_row_ + 1 : 0;
    return metrics;
  } catch (const std::exception&) {
    can_be_saved_ = !step.has_updated;
    carry_position(Archive::loading(before));
    throw;
  }
}

void Loop::do_what_is_due() {
  Progress& progress = course_.progress;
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
    const std::optional<double> watched = notify(Event::evaluate);
    progress.should_evaluate = false;
    if (watched && schedule_.plateau && progress.step > 0) schedule_.plateau->observe(*watched);
  }
  if (std::exchange(progress.should_save, false)) {
    // If saving fails, there is no use in trying again as the run stops.
    can_be_saved_ = false;
    notify(Event::save);
    can_be_saved_ = true;
  }
}

Metrics Loop::with_latest(const Metrics& metrics) const {
  Metrics all = latest_;
  all.insert(metrics.begin(), metrics.end());
  return all;
}

Metrics Loop::summary() const {
  const double seconds = earlier_seconds_ + meter_.seconds();
  return {{"train_loss", whole_run_.means()["loss"]},
          {"train_runtime", seconds},
          {"train_samples_per_second", course_.rows_done() / seconds},
          {"train_steps_per_second", static_cast<double>(course_.progress.step) / seconds},
          {"total_flos", flops_}};
}

void Loop::carry_position(const Archive& archive) {
  feed_.carry(archive["data"]);
  algorithm_->carry_position(archive);
}

void Loop::carry(const Archive& archive) {
  carry_position(archive);
  algorithm_->carry_tensors(archive);
  course_.carry(archive["course"]);
  if (archive.is_loading()) schedule_ = make_schedule(options().schedule, course_.progress.max_steps);
  if (schedule_.plateau) schedule_.plateau->carry(archive["plateau"]);

  const Archive logs = archive["logs"];
  since_log_.carry(logs["since_log"]);
  whole_run_.carry(logs["whole_run"]);
  logs.value("latest", latest_);
  logs.value("skipped", skipped_);
  logs.value("skipped_in_a_row", skipped_in_a_row_);
  double seconds = earlier_seconds_ + meter_.seconds();
  logs.value("seconds", archive.is_loading() ? earlier_seconds_ : seconds);
  logs.value("flops", flops_);
}

}  // namespace burnish
