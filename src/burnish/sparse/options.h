#pragma once

#include <optional>
#include <string>
#include <vector>

#include "burnish/core/options.h"
#include "burnish/sparse/optimizer.h"

namespace burnish::sparse {

/// docs/options.md describes each option.
struct TableOptions {
  std::vector<int> widths;  ///< The embedding width of each slot.
  bool first_order = false;
  std::string pooling = "sum";
  int64_t seed = 42;
  float initial_range = 0.01F;

  std::string sparse_optimizer = "rowwise_adagrad";
  float sparse_learning_rate = 0.05F;
  std::optional<float> first_order_learning_rate;
  std::string gradient_reduction = "sum";
  float initial_g2sum = 3;
  float sparse_beta1 = 0.9F;
  float sparse_beta2 = 0.999F;
  float sparse_epsilon = 1e-8F;
  float sparse_weight_decay = 0;
  std::optional<float> weight_bound;

  float admission_threshold = 0;
  float nonclick_weight = 0.1F;
  float click_weight = 1;
  float show_click_decay = 0.98F;
  float delete_threshold = 0.8F;
  int delete_after_unseen_days = 30;
  float base_threshold = 1.5F;
  float delta_threshold = 0.25F;
  int export_unseen_days = 16;
  double cache_rate = 0.00055;

  int64_t pass_steps = 32;
  std::optional<int64_t> device_memory;
  std::optional<int64_t> host_memory;
  std::optional<std::string> disk_path;
  bool prefetch = true;
  bool use_fused_kernels = true;

  void visit(OptionVisitor& option);
  void check() const;

  int64_t slots() const { return std::ssize(widths); }
  OptimizerArgs optimizer_args() const;
  std::vector<Layout> layouts() const;
};

}  // namespace burnish::sparse
