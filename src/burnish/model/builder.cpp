#include "burnish/model/builder.h"

namespace burnish {

bool BlockBuilder::is_saved_with_adapter(const std::string& module) const {
  if (!options_.lora) return false;
  const bool is_also_head = config_.tied && module == config_.names.tokens;
  return module == score_head_name || options_.lora->saves(module) ||
         (is_also_head && options_.lora->saves(language_head_name));
}

Parameter BlockBuilder::parameter(const std::string& module, const char* suffix, Role role, int64_t rows,
                                  int64_t columns) const {
  Parameter parameter{.name = module + suffix, .role = role, .rows = rows, .columns = columns};
  if (module == value_head_name) parameter.role = Role::value_head;
  parameter.in_adapter = parameter.is_lora() || is_saved_with_adapter(module);
  const bool may_train = !options_.lora || parameter.in_adapter || parameter.role == Role::value_head;
  parameter.trainable = options_.trainable && may_train && !options_.frozen.contains(parameter.name);
  return parameter;
}

Linear::Adapter BlockBuilder::adapter(const Module& module, int64_t inputs, int64_t first_column) {
  const LoraOptions& lora = *options_.lora;
  return {.columns = {first_column, first_column + module.outputs},
          .down = weights_.add(block_,
                               {parameter(module.name, ".lora_A.weight", Role::lora_down, lora.r, inputs)}),
          .up = weights_.add(
              block_, {parameter(module.name, ".lora_B.weight", Role::lora_up, module.outputs, lora.r)}),
          .scale = static_cast<float>(lora.scale()),
          .dropout = static_cast<float>(lora.lora_dropout)};
}

Linear BlockBuilder::linear(const std::vector<Module>& modules, int64_t inputs, bool bias) {
  Linear linear{.inputs = inputs};
  std::vector<Parameter> matrices;
  std::vector<Parameter> biases;
  const auto finish_piece = [&] {
    const int64_t first = linear.pieces.empty() ? 0 : linear.pieces.back().columns.end;
    linear.pieces.push_back({.columns = {first, linear.outputs},
                             .weight = weights_.add(block_, matrices),
                             .bias = bias ? weights_.add(block_, biases) : Handle()});
    matrices.clear();
    biases.clear();
  };
  for (const Module& module : modules) {
    Parameter matrix = parameter(module.name, ".weight", Role::matrix, module.outputs, inputs);
    matrix.transposed = config_.names.transposed;
    Parameter offset = parameter(module.name, ".bias", Role::bias, module.outputs);
    if (!matrices.empty() &&
        (matrix.trainable != matrices.back().trainable || offset.trainable != biases.back().trainable)) {
      finish_piece();
    }
    matrices.push_back(std::move(matrix));
    biases.push_back(std::move(offset));
    if (options_.lora && options_.lora->adapts(module.name)) {
      linear.adapters.push_back(adapter(module, inputs, linear.outputs));
    }
    linear.outputs += module.outputs;
  }
  finish_piece();
  return linear;
}

Norm BlockBuilder::norm(const std::string& module, int64_t width) {
  return {.weight = weights_.add(block_, {parameter(module, ".weight", Role::norm_weight, width)}),
          .bias = config_.layer_norm ? bias(module, width) : Handle(),
          .epsilon = config_.norm_epsilon};
}

Handle BlockBuilder::table(const std::string& module, Role role, int64_t rows) {
  require(!options_.lora || !options_.lora->adapts(module),
          "LoRA's target_modules names {}, and Burnish puts no adapter on an embedding or a head. Name it in "
          "modules_to_save to train it whole.",
          module);
  return weights_.add(block_, {parameter(module, ".weight", role, rows, config_.hidden)});
}

Handle BlockBuilder::bias(const std::string& module, int64_t width) {
  return weights_.add(block_, {parameter(module, ".bias", Role::bias, width)});
}

}  // namespace burnish
