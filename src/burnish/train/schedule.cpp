#include "burnish/train/schedule.h"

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

struct Stages {
  double warmup = 0;
  double total = 0;

  double progress(double step) const { return (step - warmup) / std::max(1.0, total - warmup); }

  Curve after_warmup(const Curve& curve) const {
    return [curve, *this](double step) { return step < warmup ? step / warmup : std::max(0.0, curve(step)); };
  }
};

/// From 1 at 0 down to 0 at 1, and round again.
double cosine_fall(double half_turns) {
  return 0.5 * (1 + std::cos(std::numbers::pi * half_turns));
}

double cosine_floor(ScheduleArguments& arguments, double learning_rate) {
  const std::optional<double> rate = arguments.get("min_lr");
  const std::optional<double> share = arguments.get("min_lr_rate");
  require(rate.has_value() != share.has_value(),
          "This schedule needs either min_lr or min_lr_rate in lr_scheduler_kwargs.");
  return share ? *share : (learning_rate > 0 ? *rate / learning_rate : 0);
}

Curve cosine_curve(const ScheduleOptions& options, ScheduleArguments& arguments, Stages stages) {
  const double cycles = arguments.get("num_cycles", 0.5);
  const double floor =
      options.lr_scheduler_type == "cosine" ? 0 : cosine_floor(arguments, options.learning_rate);
  const Curve fall = [=](double step) {
    return std::lerp(floor, 1, cosine_fall(2 * cycles * stages.progress(step)));
  };
  if (options.lr_scheduler_type != "cosine_warmup_with_min_lr") return stages.after_warmup(fall);
  const std::optional<double> start = arguments.get("warmup_lr_rate");
  return [=](double step) {
    if (step >= stages.warmup) return std::max(0.0, fall(step + 1));
    return start ? std::lerp(*start, 1, step / std::max(1.0, stages.warmup - 1)) : (step + 1) / stages.warmup;
  };
}

Curve polynomial_curve(const ScheduleOptions& options, ScheduleArguments& arguments, Stages stages) {
  const double last = arguments.get("lr_end", 1e-7);
  const double power = arguments.get("power", 1.0);
  require(last < options.learning_rate, "The polynomial schedule's lr_end, {}, must be below learning_rate.",
          last);
  const double floor = last / options.learning_rate;
  return stages.after_warmup([=](double step) {
    return std::lerp(floor, 1, std::pow(std::max(0.0, 1 - stages.progress(step)), power));
  });
}

Curve named_fall(ScheduleArguments& arguments, const char* name, const std::string& fallback,
                 double half_turns) {
  const std::string shape = arguments.get(name, fallback);
  require_one_of(name, shape, {"linear", "cosine", "1-sqrt"});
  return [=](double progress) {
    if (shape == "cosine") return cosine_fall(half_turns * progress);
    return 1 - (shape == "linear" ? progress : std::sqrt(progress));
  };
}

Curve warmup_stable_decay_curve(ScheduleArguments& arguments, Stages stages) {
  const double decay = arguments.get("num_decay_steps", -1.0);
  require(decay >= 0, "The warmup_stable_decay schedule needs num_decay_steps in lr_scheduler_kwargs.");
  const double decay_start =
      stages.warmup + arguments.get("num_stable_steps", stages.total - stages.warmup - decay);
  const double floor = arguments.get("min_lr_ratio", 0.0);
  const Curve rise = named_fall(arguments, "warmup_type", "linear", 1);
  const Curve fall = named_fall(arguments, "decay_type", "cosine", 2 * arguments.get("num_cycles", 0.5));
  return [=](double step) {
    if (step < stages.warmup) return std::lerp(floor, 1, rise(1 - step / stages.warmup));
    if (step < decay_start) return 1.0;
    return step < decay_start + decay ? std::lerp(floor, 1, fall((step - decay_start) / decay)) : floor;
  };
}

Curve make_curve(const ScheduleOptions& options, ScheduleArguments& arguments, Stages stages) {
  const std::string& type = options.lr_scheduler_type;
  if (type == "constant") return [](double /*step*/) { return 1.0; };
  if (type == "constant_with_warmup") return stages.after_warmup([](double /*step*/) { return 1.0; });
  if (type == "linear") return stages.after_warmup([=](double step) { return 1 - stages.progress(step); });
  if (type == "polynomial") return polynomial_curve(options, arguments, stages);
  if (type == "warmup_stable_decay") return warmup_stable_decay_curve(arguments, stages);
  if (type == "inverse_sqrt") {
    const double scale = arguments.get("timescale", stages.warmup > 0 ? stages.warmup : 10000.0);
    require_positive("timescale", scale);
    return stages.after_warmup(
        [=](double step) { return std::sqrt(scale / (step - stages.warmup + scale)); });
  }
  if (type == "cosine_with_restarts") {
    const double cycles = arguments.get("num_cycles", 1.0);
    return stages.after_warmup([=](double step) {
      return stages.progress(step) >= 1 ? 0 : cosine_fall(std::fmod(cycles * stages.progress(step), 1));
    });
  }
  return cosine_curve(options, arguments, stages);
}

}  // namespace

void ScheduleOptions::visit(OptionVisitor& visit) {
  visit("learning_rate", learning_rate);
  visit("lr_scheduler_type", lr_scheduler_type);
  visit("lr_scheduler_kwargs", lr_scheduler_kwargs);
  visit("warmup_steps", warmup_steps);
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
  make_schedule(*this, /*total_steps=*/1);
}

Schedule make_schedule(const ScheduleOptions& options, int64_t total_steps) {
  ScheduleArguments arguments(options);
  Schedule schedule;
  if (options.lr_scheduler_type == "reduce_lr_on_plateau") {
    const auto plateau = std::make_shared<Plateau>(arguments.get_all<Plateau>());
    plateau->learning_rate = options.learning_rate;
    plateau->check();
    schedule = {[plateau](int64_t /*step*/) { return plateau->state.scale; }, plateau};
  } else {
    const auto total = static_cast<double>(total_steps);
    const double warmup = options.warmup_steps;
    schedule.factor =
        make_curve(options, arguments, {warmup < 1 ? std::ceil(warmup * total) : std::floor(warmup), total});
  }
  arguments.refuse_others();
  return schedule;
}

}  // namespace burnish
