#include "burnish/train/lr_scheduler.h"

#include <cmath>
#include <memory>
#include <numbers>
#include <set>

namespace burnish {
namespace {

/// Reads `lr_scheduler_kwargs`, and remembers which names a schedule asked for.
class ScheduleArguments {
 public:
  explicit ScheduleArguments(const ScheduleOptions& options) : options_(options) {}

  template <typename T>
  T get(const char* name, T fallback) {
    known_.insert(name);
    return key_or(options_.lr_scheduler_kwargs, name, fallback);
  }

  std::optional<double> get(const char* name) { return get<std::optional<double>>(name, {}); }

  template <typename Options>
  Options get_all() {
    const Json defaults = OptionVisitor::write(Options());
    for (const auto& item : defaults.items()) known_.insert(item.key());
    return OptionVisitor::read<Options>(options_.lr_scheduler_kwargs);
  }

  void refuse_others() const {
    for (const auto& item : options_.lr_scheduler_kwargs.items()) {
      require(known_.contains(item.key()), "lr_scheduler_kwargs has '{}', but the {} schedule takes {}.",
              item.key(), options_.lr_scheduler_type,
              known_.empty() ? "none" : fmt::to_string(fmt::join(known_, ", ")));
    }
  }

 private:
  const ScheduleOptions& options_;
  std::set<std::string> known_;
};

using Curve = std::function<double(double step)>;

struct Steps {
  double warmup = 0;
  double total = 0;

  double progress(double step) const { return (step - warmup) / std::max(1.0, total - warmup); }

  Curve after_warmup(const Curve& curve) const {
    return [curve, *this](double step) { return step < warmup ? step / warmup : std::max(0.0, curve(step)); };
  }
};

/// Falls from 1 at 0 to 0 at 1, and is periodic.
double cosine_decay(double half_turns) {
  return 0.5 * (1 + std::cos(std::numbers::pi * half_turns));
}

double cosine_floor(ScheduleArguments& arguments, double learning_rate) {
  const std::optional<double> rate = arguments.get("min_lr");
  const std::optional<double> ratio = arguments.get("min_lr_rate");
  require(rate.has_value() != ratio.has_value(),
          "This schedule needs either min_lr or min_lr_rate in lr_scheduler_kwargs.");
  return ratio ? *ratio : (learning_rate > 0 ? *rate / learning_rate : 0);
}

Curve cosine_curve(const ScheduleOptions& options, ScheduleArguments& arguments, Steps steps) {
  const double cycles = arguments.get("num_cycles", 0.5);
  const double floor =
      options.lr_scheduler_type == "cosine" ? 0 : cosine_floor(arguments, options.learning_rate);
  const Curve decay_curve = [=](double step) {
    return std::lerp(floor, 1, cosine_decay(2 * cycles * steps.progress(step)));
  };
  if (options.lr_scheduler_type != "cosine_warmup_with_min_lr") return steps.after_warmup(decay_curve);
  const std::optional<double> start = arguments.get("warmup_lr_rate");
  return [=](double step) {
    if (step >= steps.warmup) return std::max(0.0, decay_curve(step + 1));
    return start ? std::lerp(*start, 1, step / std::max(1.0, steps.warmup - 1)) : (step + 1) / steps.warmup;
  };
}

Curve polynomial_curve(const ScheduleOptions& options, ScheduleArguments& arguments, Steps steps) {
  const double last = arguments.get("lr_end", 1e-7);
  const double power = arguments.get("power", 1.0);
  require(last < options.learning_rate, "The polynomial schedule's lr_end, {}, must be below learning_rate.",
          last);
  const double floor = last / options.learning_rate;
  return steps.after_warmup([=](double step) {
    return std::lerp(floor, 1, std::pow(std::max(0.0, 1 - steps.progress(step)), power));
  });
}

Curve named_decay(ScheduleArguments& arguments, const char* name, const std::string& fallback,
                  double half_turns) {
  const std::string shape = arguments.get(name, fallback);
  require_one_of(name, shape, {"linear", "cosine", "1-sqrt"});
  return [=](double progress) {
    if (shape == "cosine") return cosine_decay(half_turns * progress);
    return 1 - (shape == "linear" ? progress : std::sqrt(progress));
  };
}

Curve warmup_stable_decay_curve(ScheduleArguments& arguments, Steps steps) {
  const double decay = arguments.get("num_decay_steps", -1.0);
  require(decay >= 0, "The warmup_stable_decay schedule needs num_decay_steps in lr_scheduler_kwargs.");
  const double decay_start =
      steps.warmup + arguments.get("num_stable_steps", steps.total - steps.warmup - decay);
  const double floor = arguments.get("min_lr_ratio", 0.0);
  const Curve warmup_curve = named_decay(arguments, "warmup_type", "linear", 1);
  const Curve decay_curve =
      named_decay(arguments, "decay_type", "cosine", 2 * arguments.get("num_cycles", 0.5));
  return [=](double step) {
    if (step < steps.warmup) return std::lerp(floor, 1, warmup_curve(1 - step / steps.warmup));
    if (step < decay_start) return 1.0;
    return step < decay_start + decay ? std::lerp(floor, 1, decay_curve((step - decay_start) / decay))
                                      : floor;
  };
}

Curve make_curve(const ScheduleOptions& options, ScheduleArguments& arguments, Steps steps) {
  const std::string& type = options.lr_scheduler_type;
  if (type == "constant") return [](double /*step*/) { return 1.0; };
  if (type == "constant_with_warmup") return steps.after_warmup([](double /*step*/) { return 1.0; });
  if (type == "linear") return steps.after_warmup([=](double step) { return 1 - steps.progress(step); });
  if (type == "polynomial") return polynomial_curve(options, arguments, steps);
  if (type == "warmup_stable_decay") return warmup_stable_decay_curve(arguments, steps);
  if (type == "inverse_sqrt") {
    const double scale = arguments.get("timescale", steps.warmup > 0 ? steps.warmup : 10000.0);
    require_positive("timescale", scale);
    return steps.after_warmup([=](double step) { return std::sqrt(scale / (step - steps.warmup + scale)); });
  }
  if (type == "cosine_with_restarts") {
    const double cycles = arguments.get("num_cycles", 1.0);
    return steps.after_warmup([=](double step) {
      return steps.progress(step) >= 1 ? 0 : cosine_decay(std::fmod(cycles * steps.progress(step), 1));
    });
  }
  return cosine_curve(options, arguments, steps);
}

}  // namespace

void Plateau::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, mode, threshold_mode, threshold, factor, min_lr, eps, patience, cooldown);
}

void Plateau::check() const {
  require_one_of("The schedule's mode", mode, {"min", "max"});
  require_one_of("The schedule's threshold_mode", threshold_mode, {"rel", "abs"});
  require_fraction("The schedule's factor", factor);
}

void Plateau::observe(double metric) {
  const double margin = threshold_mode == "rel" ? state.best * threshold : threshold;
  const bool beats_best = mode == "min" ? metric < state.best - margin : metric > state.best + margin;
  ++state.bad_evaluations;
  if (std::isfinite(metric) && (!state.has_best || beats_best)) {
    state.has_best = true;
    state.best = metric;
    state.bad_evaluations = 0;
  }
  if (state.cooldown_left > 0) {
    --state.cooldown_left;
    state.bad_evaluations = 0;
  }
  if (state.bad_evaluations <= patience) return;
  const double rate = state.scale * learning_rate;
  const double lowered = std::max(rate * factor, min_lr);
  if (rate - lowered > eps) state.scale = lowered / learning_rate;
  state.cooldown_left = cooldown;
  state.bad_evaluations = 0;
}

void Plateau::serialize(const Archive& archive) {
  archive.value("scale", state.scale);
  archive.value("has_best", state.has_best);
  archive.value("best", state.best);
  archive.value("waited", state.bad_evaluations);
  archive.value("cooling", state.cooldown_left);
}

void ScheduleOptions::check() const {
  require_at_least("learning_rate", learning_rate, 0);
  require_at_least("warmup_steps", warmup_steps, 0);
  require_one_of("lr_scheduler_type", lr_scheduler_type,
                 {"linear", "cosine", "cosine_with_restarts", "polynomial", "constant",
                  "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau", "cosine_with_min_lr",
                  "cosine_warmup_with_min_lr", "warmup_stable_decay"});
  require(lr_scheduler_kwargs.is_null() || lr_scheduler_kwargs.is_object(),
          "lr_scheduler_kwargs must be a mapping, but is {}.", lr_scheduler_kwargs.dump());
  make_lr_scheduler(*this, /*total_steps=*/1);
}

LrScheduler make_lr_scheduler(const ScheduleOptions& options, int64_t total_steps) {
  ScheduleArguments arguments(options);
  LrScheduler scheduler;
  if (options.lr_scheduler_type == "reduce_lr_on_plateau") {
    const auto plateau = std::make_shared<Plateau>(arguments.get_all<Plateau>());
    plateau->learning_rate = options.learning_rate;
    plateau->check();
    scheduler = {[plateau](int64_t /*step*/) { return plateau->state.scale; }, plateau};
  } else {
    const auto total = static_cast<double>(total_steps);
    const double warmup = options.warmup_steps;
    scheduler.factor =
        make_curve(options, arguments, {warmup < 1 ? std::ceil(warmup * total) : std::floor(warmup), total});
  }
  arguments.refuse_others();
  return scheduler;
}

}  // namespace burnish
