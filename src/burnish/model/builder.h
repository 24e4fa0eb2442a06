#pragma once

#include <string>
#include <vector>

#include "burnish/core/numbers.h"
#include "burnish/model/config.h"
#include "burnish/model/dora.h"
#include "burnish/model/grouped_linear.h"
#include "burnish/model/norm.h"
#include "burnish/model/options.h"

namespace burnish {

/// Registers one block's parameters, and decides which of them train and which get a LoRA adapter.
class BlockBuilder {
 public:
  BlockBuilder(Weights& weights, const ModelConfig& config, const ModelOptions& options, int64_t block)
      : weights_(weights), config_(config), options_(options), block_(block) {}

  int64_t block() const { return block_; }

  /// What a mixer selects, and what its layer selects at the end. The balance loss needs the routing of all
  /// tokens, so a last layer with experts computes them all.
  RowSelection rows() const { return {.outputs_only = is_last_layer() && !has_experts()}; }
  RowSelection late_rows() const { return {.outputs_only = is_last_layer() && has_experts()}; }

  int64_t compute_bytes() const { return static_cast<int64_t>(c10::elementSize(weights_.dtype())); }

  Linear linear(const LinearSpec& spec) { return linear(spec, options_.quantization.has_value()); }

  /// Loading never quantises a router, since its rounding would change which experts run.
  Linear router(const LinearSpec& spec) { return linear(spec, /*quantizes=*/false); }
  GroupedLinear grouped_linear(const GroupedLinearSpec& spec);
  Norm norm(const std::optional<NormSpec>& spec, int64_t width);
  BranchOutput branch(const BranchSpec& spec) { return {norm(spec.norm, config_.hidden), spec.multiplier}; }

  /// What the branch's end saves for each token.
  int64_t record_bytes(const BranchOutput& branch) const {
    return branch.norm.weight ? config_.hidden * compute_bytes() : 0;
  }

  /// A parameter that is no linear module's. As a matrix it is held as [any, its last size], and takes weight
  /// decay.
  Handle tensor(const std::string& name, Role role, const std::vector<int64_t>& shape);

  /// An embedding or a head: [rows, hidden], with no adapter. These two take a module's full name.
  Handle table(const std::string& module, Role role, int64_t rows);
  Handle bias(const std::string& module, int64_t width);

  bool trains(Handle handle) const { return weights_.trains(handle); }

 private:
  bool is_last_layer() const { return block_ == std::ssize(config_.layers); }
  bool has_experts() const {
    return std::holds_alternative<ExpertsSpec>(config_.layers[block_ - 1].feed_forward);
  }
  std::string full_name(const std::string& name) const { return config_.base_model_prefix + name; }

  Parameter parameter(const std::string& module, const std::string& suffix, Role role, int64_t rows,
                      int64_t columns = 0) const;
  Parameter shaped_parameter(const std::string& name, Role role, const std::vector<int64_t>& shape) const;
  bool is_saved_with_adapter(const std::string& module) const;
  void count_product(BlockSizes& sizes, Handle matrix, int64_t elements) const;
  BlockSizes sizes_of(const Linear& linear) const;
  std::vector<Linear::Adapters> adapters(const LinearSpec& spec);
  Linear linear(const LinearSpec& spec, bool quantizes);
  Dora dora(const LinearSpec& spec, const LinearSpec::Module& module, const Parameter& matrix,
            int64_t first_column);

  /// Quantises a frozen matrix if its checkpoint has it so, or if `quantizes` and it is not skipped.
  void choose_format(Parameter& matrix, bool quantizes) const;

  Weights& weights_;
  const ModelConfig& config_;
  const ModelOptions& options_;
  int64_t block_;
  int64_t next_dropout_site_ = block_ << 16;  ///< So that no two adapters of a model share a mask.
};

}  // namespace burnish
