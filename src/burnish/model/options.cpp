#include "burnish/model/options.h"

#include <cmath>

namespace burnish {

void LoraOptions::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, r, lora_alpha, lora_dropout, use_rslora, target_modules, modules_to_save,
                ensure_weight_tying);
}

void LoraOptions::check() const {
  require_at_least("LoRA's r", r, 1);
  require_fraction("lora_dropout", lora_dropout);
}

double LoraOptions::scale() const {
  return lora_alpha / (use_rslora ? std::sqrt(r) : static_cast<double>(r));
}

bool LoraOptions::adapts(const std::string& module) const {
  const auto names_it = [&](const std::string& target) { return ("." + module).ends_with("." + target); };
  return !saves(module) && std::any_of(target_modules.begin(), target_modules.end(), names_it);
}

bool LoraOptions::saves(const std::string& module) const {
  // PEFT also saves the submodules of a named module.
  const auto names_it = [&](const std::string& ending) {
    return ("." + module + ".").find("." + ending + ".") != std::string::npos;
  };
  return std::any_of(modules_to_save.begin(), modules_to_save.end(), names_it);
}

void ModelOptions::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, device, bf16, use_fused_kernels, seed, trainable, frozen, vocab_size, head,
                num_labels);
  Json adapter = lora ? OptionVisitor::write(*lora) : Json();
  visit("lora", adapter);
  if (!adapter.is_null()) lora = OptionVisitor::read<LoraOptions>(adapter);
}

void ModelOptions::check() const {
  require_one_of("head", head, {"language", "scores", "language_and_value"});
  require_at_least("num_labels", num_labels, 1);
  if (lora) lora->check();
}

}  // namespace burnish
