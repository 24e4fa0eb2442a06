#include "burnish/model/options.h"

#include <cmath>

namespace burnish {
namespace {

bool ends_with_name(const std::string& name, const std::string& suffix) {
  return ("." + name).ends_with("." + suffix);
}

bool is_among(const std::string& name, const std::vector<std::string>& suffixes) {
  return std::ranges::any_of(suffixes,
                             [&](const std::string& suffix) { return ends_with_name(name, suffix); });
}

template <typename T>
T value_for(const std::string& name, const std::map<std::string, T>& pattern, T usual) {
  const auto found =
      std::ranges::find_if(pattern, [&](const auto& entry) { return ends_with_name(name, entry.first); });
  return found == pattern.end() ? usual : found->second;
}

template <typename Options>
void visit_optional(OptionVisitor& visit, const char* name, std::optional<Options>& options) {
  Json values = options ? OptionVisitor::write(*options) : Json();
  visit(name, values);
  if (!values.is_null()) options = OptionVisitor::read<Options>(values);
}

}  // namespace

void LoraOptions::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, r, lora_alpha, lora_dropout, use_rslora, use_dora, has_gaussian_init, target_modules,
                target_parameters, rank_pattern, alpha_pattern, modules_to_save, ensure_weight_tying);
}

void LoraOptions::check() const {
  require_at_least("LoRA's r", r, 1);
  for (const auto& [target, rank] : rank_pattern) require_at_least("A rank in LoRA's rank_pattern", rank, 1);
  require(!use_dora || target_parameters.empty(),
          "As in PEFT, an adapter on experts or routers cannot use DoRA.");
  require_fraction("lora_dropout", lora_dropout);
  require(lora_dropout == 0 || target_parameters.empty(),
          "As in PEFT, an adapter on experts or routers (target_parameters) has no dropout. Set lora_dropout "
          "to 0.");
}

int64_t LoraOptions::rank(const std::string& target) const {
  return value_for(target, rank_pattern, r);
}

double LoraOptions::scale(const std::string& target) const {
  const auto own_rank = static_cast<double>(rank(target));
  return value_for(target, alpha_pattern, lora_alpha) / (use_rslora ? std::sqrt(own_rank) : own_rank);
}

bool LoraOptions::adapts(const std::string& module) const {
  return (!saves(module) && is_among(module, target_modules)) || adapts_parameter(module + ".weight");
}

bool LoraOptions::adapts_parameter(const std::string& parameter) const {
  return !saves(parameter.substr(0, parameter.rfind('.'))) && is_among(parameter, target_parameters);
}

bool LoraOptions::saves(const std::string& module) const {
  // PEFT also saves the submodules of a named module.
  const auto names_it = [&](const std::string& ending) {
    return ("." + module + ".").find("." + ending + ".") != std::string::npos;
  };
  return std::any_of(modules_to_save.begin(), modules_to_save.end(), names_it);
}

void QuantizationOptions::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, quant_type, use_double_quant, skip_modules);
}

ops::QuantFormat QuantizationOptions::format() const {
  require_one_of("bnb_4bit_quant_type", quant_type, {"nf4", "fp4", "fp8"});
  if (quant_type == "fp8") return {ops::QuantType::fp8};
  return {quant_type == "nf4" ? ops::QuantType::nf4 : ops::QuantType::fp4, use_double_quant};
}

void ModelOptions::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, device, bf16, fp16, bf16_stochastic_round, use_fused_kernels, seed, trainable, frozen,
                vocab_size, head, num_labels, router_aux_loss_coef, optimizer_bytes_per_parameter);
  visit_optional(visit, "lora", lora);
  visit_optional(visit, "quantization", quantization);
}

void ModelOptions::check() const {
  require_one_of("head", head, {"language", "scores", "language_and_value"});
  require_at_least("num_labels", num_labels, 1);
  if (lora) lora->check();
}

}  // namespace burnish
