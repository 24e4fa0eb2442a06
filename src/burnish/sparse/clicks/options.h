#pragma once

#include "burnish/sparse/options.h"

namespace burnish::sparse {

/// docs/options.md describes each option.
struct ClickOptions {
  std::string model = "deepfm";
  int64_t numerics = 0;  ///< The number of dense features in an example.
  std::vector<int64_t> hidden_sizes{128, 64};
  int64_t cross_layers = 2;
  double learning_rate = 1e-3;
  double weight_decay = 0;

  int64_t per_device_train_batch_size = 256;
  std::optional<int64_t> per_device_eval_batch_size;
  int64_t num_train_epochs = 1;
  int64_t max_steps = -1;
  int64_t shuffle_rows = 1 << 18;

  int64_t logging_steps = 100;
  int64_t eval_steps = 0;
  int64_t save_steps = 10000;
  int64_t shrink_steps = 0;
  int64_t export_steps = 0;

  TableOptions table;  ///< Its options share one JSON object with the others.

  void visit(OptionVisitor& option);
  void check() const;

  bool has_linear_part() const { return model == "lr" || has_pairs(); }
  bool has_pairs() const { return model == "fm" || model == "deepfm"; }
  bool has_network() const { return model != "lr" && model != "fm"; }

  /// Returns the table's options, with rows reduced to the parts that the model reads.
  TableOptions table_of_model() const;
};

}  // namespace burnish::sparse
