#include "burnish/sparse/clicks/options.h"

namespace burnish::sparse {

bool ClickOptions::has_linear_part() const {
  return model == "lr" || has_pairs();
}

bool ClickOptions::has_pairs() const {
  return model == "fm" || model == "deepfm";
}

bool ClickOptions::has_network() const {
  return model != "lr" && model != "fm";
}

void ClickOptions::check() const {
  constexpr double max_size = 1 << 16;
  constexpr double max_batch = 1 << 24;
  const auto between = [](const char* name, int64_t value, double low, double high = INFINITY) {
    require_at_least(name, static_cast<double>(value), low);
    require_between(name, static_cast<double>(value), low, high);
  };
  require_one_of("model", model, {"lr", "fm", "dnn", "deepfm", "dcnv2"});
  between("The count of numeric columns", numerics, 0, max_size);
  for (const int64_t size : hidden_sizes) between("Each of hidden_sizes", size, 1, max_size);
  between("cross_layers", cross_layers, 1, 100);
  require_at_least("learning_rate", learning_rate, 0);
  require_at_least("weight_decay", weight_decay, 0);
  between("per_device_train_batch_size", per_device_train_batch_size, 1, max_batch);
  between("per_device_eval_batch_size", per_device_eval_batch_size.value_or(1), 1, max_batch);
  between("num_train_epochs", num_train_epochs, 1);
  between("shuffle_rows", shuffle_rows.value_or(0), 0);
  between("logging_steps", logging_steps, 0);
  between("eval_steps", eval_steps, 0);
  between("save_steps", save_steps, 0);
  between("shrink_steps", shrink_steps, 0);
  between("export_steps", export_steps, 0);
  table_of_model().check();
}

/// Returns the table's options, with rows reduced to the parts that the model reads.
TableOptions ClickOptions::table_of_model() const {
  TableOptions options = table;
  options.first_order = has_linear_part();
  if (model == "lr") std::fill(options.widths.begin(), options.widths.end(), 0);
  return options;
}

}  // namespace burnish::sparse
