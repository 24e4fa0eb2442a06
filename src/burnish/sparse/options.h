// Generated from python/burnish/configs by `make options`. Do not edit.
// docs/options.md describes each option.
// clang-format off
#pragma once

#include "burnish/core/options.h"
#include "burnish/sparse/optimizer.h"

namespace burnish::sparse {

struct TableOptions {
  std::string pooling = "sum";
  int64_t seed = 42;
  float initial_range = 0.01;
  std::string sparse_optimizer = "rowwise_adagrad";
  float sparse_learning_rate = 0.05;
  std::optional<float> first_order_learning_rate;
  std::string gradient_reduction = "sum";
  float initial_g2sum = 3.0;
  float sparse_beta1 = 0.9;
  float sparse_beta2 = 0.999;
  std::optional<float> sparse_epsilon;
  float sparse_weight_decay = 0.0;
  std::optional<float> weight_bound;
  float admission_threshold = 0.0;
  float nonclick_weight = 0.1;
  float click_weight = 1.0;
  float show_click_decay = 0.98;
  float delete_threshold = 0.8;
  int delete_after_unseen_days = 30;
  float base_threshold = 0.0;
  float delta_threshold = 0.0;
  std::optional<int> export_unseen_days;
  double cache_rate = 0.00055;
  int64_t pass_steps = 32;
  std::optional<int64_t> device_memory;
  std::optional<int64_t> host_memory;
  std::optional<std::string> disk_path;
  bool prefetch = true;
  bool use_fused_kernels = true;
  std::vector<int> widths;
  bool first_order = false;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, pooling, seed, initial_range, sparse_optimizer, sparse_learning_rate, first_order_learning_rate, gradient_reduction, initial_g2sum, sparse_beta1, sparse_beta2, sparse_epsilon, sparse_weight_decay, weight_bound, admission_threshold, nonclick_weight, click_weight, show_click_decay, delete_threshold, delete_after_unseen_days, base_threshold, delta_threshold, export_unseen_days, cache_rate, pass_steps, device_memory, host_memory, disk_path, prefetch, use_fused_kernels, widths, first_order); }
  void check() const;
  int64_t slots() const;
  OptimizerArgs optimizer_args() const;
  std::vector<Layout> layouts() const;
};

}  // namespace burnish::sparse
