#include "burnish/sparse/options.h"

#include <array>

namespace burnish::sparse {
namespace {

// In the order of `Optimizer`.
constexpr std::array<std::string_view, 6> optimizer_names{"sgd",  "adagrad",     "std_adagrad",
                                                          "adam", "shared_adam", "rowwise_adagrad"};
constexpr int max_width = 1 << 14;  // This limit keeps the total columns of all slots within an int32.
constexpr int max_unseen_days = 254;

Optimizer optimizer_named(std::string_view name) {
  const auto* found = std::find(optimizer_names.begin(), optimizer_names.end(), name);
  require(found != optimizer_names.end(), "sparse_optimizer is '{}', but must be one of: {}.", name,
          fmt::join(optimizer_names, ", "));
  return static_cast<Optimizer>(found - optimizer_names.begin());
}

}  // namespace

int64_t TableOptions::slots() const {
  return std::ssize(widths);
}

void TableOptions::check() const {
  require_between("The number of slots", static_cast<double>(slots()), 1, max_slots);
  for (const int width : widths) require_between("A slot's width", width, first_order ? 0 : 1, max_width);
  require_one_of("pooling", pooling, {"sum", "mean"});
  require_one_of("gradient_reduction", gradient_reduction, {"sum", "mean"});
  optimizer_named(sparse_optimizer);
  require_at_least("initial_range", initial_range, 0);
  require_at_least("sparse_learning_rate", sparse_learning_rate, 0);
  require_at_least("first_order_learning_rate", first_order_learning_rate.value_or(0), 0);
  require_positive("initial_g2sum", initial_g2sum);
  require_fraction("sparse_beta1", sparse_beta1);
  require_fraction("sparse_beta2", sparse_beta2);
  require_positive("sparse_epsilon", sparse_epsilon.value_or(1));
  require_at_least("sparse_weight_decay", sparse_weight_decay, 0);
  require_positive("weight_bound", weight_bound.value_or(1));
  require_at_least("nonclick_weight", nonclick_weight, 0);
  require_at_least("click_weight", click_weight, 0);
  require_between("show_click_decay", show_click_decay, 0, 1);
  require_between("delete_after_unseen_days", delete_after_unseen_days, 0, max_unseen_days);
  require_between("export_unseen_days", export_unseen_days.value_or(0), 0, max_unseen_days);
  require_between("cache_rate", cache_rate, 0, 1);
  require_at_least("pass_steps", static_cast<double>(pass_steps), 1);
  require_at_least("host_memory", static_cast<double>(host_memory.value_or(0)), 0);
  require_positive("device_memory", static_cast<double>(device_memory.value_or(1)));
}

OptimizerArgs TableOptions::optimizer_args() const {
  return {.optimizer = optimizer_named(sparse_optimizer),
          .learning_rate = sparse_learning_rate,
          .first_order_learning_rate = first_order_learning_rate.value_or(sparse_learning_rate),
          .initial_g2sum = initial_g2sum,
          .beta1 = sparse_beta1,
          .beta2 = sparse_beta2,
          .epsilon = sparse_epsilon.value_or(1e-8F),
          .weight_decay = sparse_weight_decay,
          .weight_bound = weight_bound.value_or(INFINITY),
          .mean_reduction = gradient_reduction == "mean",
          .initial_range = initial_range,
          .admission_threshold = admission_threshold,
          .nonclick_weight = nonclick_weight,
          .click_weight = click_weight,
          .seed = purpose_key(seed, Purpose::initialisation)};
}

std::vector<Layout> TableOptions::layouts() const {
  std::vector<Layout> layouts(widths.size());
  const Optimizer optimizer = optimizer_named(sparse_optimizer);
  for (int64_t slot = 0; slot < slots(); ++slot) layouts[slot] = {optimizer, first_order, widths[slot]};
  return layouts;
}

}  // namespace burnish::sparse
