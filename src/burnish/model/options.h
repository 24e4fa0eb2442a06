#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "burnish/core/options.h"
#include "burnish/model/partition.h"

namespace burnish {

/// Under PEFT's names. Modules are named whole or by an ending.
struct LoraOptions {
  int64_t r = 8;
  double lora_alpha = 8;
  double lora_dropout = 0;
  bool use_rslora = false;
  std::vector<std::string> target_modules;
  std::vector<std::string> modules_to_save;
  bool ensure_weight_tying = false;

  void visit(OptionVisitor& visit);
  void check() const;

  double scale() const;
  bool adapts(const std::string& module) const;
  bool saves(const std::string& module) const;
};

/// How a model is held, and what of it trains.
struct ModelOptions {
  std::optional<std::string> device;  ///< Unset: the best there is.
  std::optional<bool> bf16;           ///< Unset: where the hardware has it.
  bool use_fused_kernels = true;
  uint64_t seed = 42;
  bool trainable = true;
  std::set<std::string> frozen;   ///< Names of parameters.
  int64_t vocab_size = 0;         ///< One above the config's grows the embedding and the head.
  std::string head = "language";  ///< Or "scores", or "language_and_value".
  int64_t num_labels = 1;         ///< Of the scores.
  std::optional<LoraOptions> lora;
  Partition partition;  ///< It comes from a mesh, and not from JSON.

  void visit(OptionVisitor& visit);
  void check() const;
};

}  // namespace burnish
