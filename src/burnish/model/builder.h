#pragma once

#include <string>
#include <vector>

#include "burnish/model/config.h"
#include "burnish/model/linear.h"
#include "burnish/model/norm.h"
#include "burnish/model/options.h"

namespace burnish {

/// Adds one block's modules to the weights, deciding what trains and what gets an adapter.
class BlockBuilder {
 public:
  BlockBuilder(Weights& weights, const ModelConfig& config, const ModelOptions& options, int64_t block)
      : weights_(weights), config_(config), options_(options), block_(block) {}

  struct Module {
    std::string name;
    int64_t outputs = 0;
  };

  Linear linear(const std::vector<Module>& modules, int64_t inputs, bool bias);
  Norm norm(const std::string& module, int64_t width);

  /// An embedding or a head: [rows, hidden], with no adapter.
  Handle table(const std::string& module, Role role, int64_t rows);
  Handle bias(const std::string& module, int64_t width);

 private:
  Parameter parameter(const std::string& module, const char* suffix, Role role, int64_t rows,
                      int64_t columns = 0) const;
  bool is_saved_with_adapter(const std::string& module) const;
  Linear::Adapter adapter(const Module& module, int64_t inputs, int64_t first_column);

  Weights& weights_;
  const ModelConfig& config_;
  const ModelOptions& options_;
  int64_t block_;
};

}  // namespace burnish
