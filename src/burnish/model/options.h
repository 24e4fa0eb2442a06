#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "burnish/core/options.h"
#include "burnish/model/partition.h"
#include "burnish/ops/quantized_layout.h"

namespace burnish {

/// The names are PEFT's. A module or a parameter is given by its full name or by a suffix.
struct LoraOptions {
  int64_t r = 8;
  double lora_alpha = 8;
  double lora_dropout = 0;
  bool use_rslora = false;
  bool use_dora = false;
  bool has_gaussian_init = false;  ///< PEFT's init_lora_weights="gaussian".
  std::vector<std::string> target_modules;
  std::vector<std::string> target_parameters;  ///< Stacks of experts, or the weights of routers.
  std::map<std::string, int64_t>
      rank_pattern;  ///< These two override r and lora_alpha for a module or a stack.
  std::map<std::string, double> alpha_pattern;
  std::vector<std::string> modules_to_save;
  bool ensure_weight_tying = false;

  void visit(OptionVisitor& visit);
  void check() const;

  int64_t rank(const std::string& target) const;
  double scale(const std::string& target) const;
  bool adapts(const std::string& module) const;
  bool adapts_parameter(const std::string& parameter) const;
  bool saves(const std::string& module) const;
};

/// How to quantise the layers' frozen matrices while they load.
struct QuantizationOptions {
  std::string quant_type = "nf4";  ///< Or "fp4". On `meta`, also "fp8".
  bool use_double_quant = false;
  std::set<std::string> skip_modules;  ///< Full names.

  void visit(OptionVisitor& visit);
  ops::QuantFormat format() const;
};

/// Where a model lives, its precision, and which of its parameters train.
struct ModelOptions {
  std::optional<std::string> device;  ///< Unset: the best there is.
  std::optional<bool> bf16;           ///< Unset: true where the hardware supports it.
  bool use_fused_kernels = true;
  uint64_t seed = 42;
  bool trainable = true;
  std::set<std::string> frozen;   ///< Names of parameters.
  int64_t vocab_size = 0;         ///< If larger than the config's, the embedding and the head grow.
  std::string head = "language";  ///< Or "scores", or "language_and_value".
  int64_t num_labels = 1;         ///< For the "scores" head.
  std::optional<LoraOptions> lora;
  std::optional<double> router_aux_loss_coef;  ///< Unset: the config's.
  std::optional<QuantizationOptions> quantization;
  bool fp16 = false;                   ///< Computes in float16, for which the CPU has no kernels.
  bool bf16_stochastic_round = false;  ///< Trains the bfloat16 weights themselves, with no float32 copy.
  /// Lets loading refuse at once a model that would not fit beside its optimizer's state.
  double optimizer_bytes_per_parameter = 8;

  // These are not read from JSON.
  Partition partition;
  std::map<std::string, ops::QuantFormat> stored_formats;  ///< Of a quantised checkpoint's tensors.

  void visit(OptionVisitor& visit);
  void check() const;
};

}  // namespace burnish
