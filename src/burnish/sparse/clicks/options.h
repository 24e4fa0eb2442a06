// Generated from python/burnish/configs by `make options`. Do not edit.
// docs/options.md describes each option.
// clang-format off
#pragma once

#include "burnish/sparse/options.h"

namespace burnish::sparse {

struct ClickOptions {
  TableOptions table;
  std::string model = "deepfm";
  std::vector<int64_t> hidden_sizes = {128, 64};
  int64_t cross_layers = 2;
  double learning_rate = 0.001;
  double weight_decay = 0.0;
  int64_t per_device_train_batch_size = 256;
  std::optional<int64_t> per_device_eval_batch_size;
  int64_t num_train_epochs = 1;
  int64_t max_steps = -1;
  std::optional<int64_t> shuffle_rows;
  int64_t logging_steps = 100;
  int64_t eval_steps = 0;
  int64_t save_steps = 10000;
  int64_t shrink_steps = 0;
  int64_t export_steps = 0;
  int64_t numerics = 0;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, table, model, hidden_sizes, cross_layers, learning_rate, weight_decay, per_device_train_batch_size, per_device_eval_batch_size, num_train_epochs, max_steps, shuffle_rows, logging_steps, eval_steps, save_steps, shrink_steps, export_steps, numerics); }
  void check() const;
  bool has_linear_part() const;
  bool has_pairs() const;
  bool has_network() const;
  TableOptions table_of_model() const;
};

}  // namespace burnish::sparse
