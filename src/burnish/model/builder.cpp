#include "burnish/model/builder.h"

namespace burnish {

bool BlockBuilder::is_saved_with_adapter(const std::string& module) const {
  if (!options_.lora) return false;
  const bool is_also_head = config_.tied && module == config_.token_embedding;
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

std::vector<Linear::Adapters> BlockBuilder::adapters(const LinearSpec& spec) {
  if (!options_.lora) return {};
  const LoraOptions& lora = *options_.lora;
  struct Stack {
    std::vector<Range> columns;
    std::vector<Parameter> downs, ups;
  };
  std::vector<Stack> stacks;
  Range columns;
  for (const LinearSpec::Module& module : spec.modules) {
    columns = {columns.end, columns.end + module.outputs};
    if (!lora.adapts(module.name)) continue;
    Parameter down = parameter(module.name, ".lora_A.weight", Role::lora_down, lora.r, spec.inputs);
    Parameter up = parameter(module.name, ".lora_B.weight", Role::lora_up, module.outputs, lora.r);
    if (stacks.empty() || down.trainable != stacks.back().downs.back().trainable ||
        up.trainable != stacks.back().ups.back().trainable) {
      stacks.emplace_back();
    }
    stacks.back().columns.push_back(columns);
    stacks.back().downs.push_back(std::move(down));
    stacks.back().ups.push_back(std::move(up));
  }
  std::vector<Linear::Adapters> all;
  for (const Stack& stack : stacks) {
    all.push_back({.columns = stack.columns,
                   .down = weights_.add(block_, stack.downs),
                   .up = weights_.add(block_, stack.ups),
                   .rank = lora.r,
                   .scale = static_cast<float>(lora.scale()),
                   .dropout = static_cast<float>(lora.lora_dropout),
                   .first_dropout_site = next_dropout_site_});
    next_dropout_site_ += all.back().size();
  }
  return all;
}

BlockSizes BlockBuilder::sizes_of(const Linear& linear) const {
  BlockSizes sizes{.base_flops = 2 * linear.inputs * linear.outputs,
                   .largest_matrix = {linear.outputs, linear.inputs}};
  const auto count = [&](Handle matrix, int64_t elements) {
    sizes.forward_flops += 2 * elements;
    if (weights_.trains(matrix)) sizes.weight_gradient_flops += 2 * elements;
  };
  for (const Linear::Piece& piece : linear.pieces) count(piece.weight, linear.inputs * piece.columns.size());
  for (const Linear::Adapters& stack : linear.adapters) {
    for (const Range columns : stack.columns) {
      count(stack.down, stack.rank * linear.inputs);
      count(stack.up, stack.rank * columns.size());
    }
  }
  sizes.recompute_flops = sizes.forward_flops;
  return sizes;
}

Linear BlockBuilder::linear(const LinearSpec& spec) {
  const int64_t inputs = spec.inputs;
  Linear linear{.inputs = inputs, .adapters = adapters(spec)};
  std::vector<Parameter> matrices;
  std::vector<Parameter> biases;
  const auto finish_piece = [&] {
    const int64_t first = linear.pieces.empty() ? 0 : linear.pieces.back().columns.end;
    linear.pieces.push_back({.columns = {first, linear.outputs},
                             .weight = weights_.add(block_, matrices),
                             .bias = spec.bias ? weights_.add(block_, biases) : Handle()});
    matrices.clear();
    biases.clear();
  };
  for (const LinearSpec::Module& module : spec.modules) {
    Parameter matrix = parameter(module.name, ".weight", Role::matrix, module.outputs, inputs);
    matrix.transposed = spec.transposed;
    Parameter bias_parameter = parameter(module.name, ".bias", Role::bias, module.outputs);
    if (!matrices.empty() && (matrix.trainable != matrices.back().trainable ||
                              bias_parameter.trainable != biases.back().trainable)) {
      finish_piece();
    }
    matrices.push_back(std::move(matrix));
    biases.push_back(std::move(bias_parameter));
    linear.outputs += module.outputs;
  }
  finish_piece();
  linear.sizes = sizes_of(linear);
  return linear;
}

Norm BlockBuilder::norm(const std::optional<NormSpec>& spec, int64_t width) {
  if (!spec) return {};
  const Role role = spec->weight_offset == 0 ? Role::norm_weight : Role::bias;  // The gain starts at 1.
  return {.weight = weights_.add(block_, {parameter(spec->module, ".weight", role, width)}),
          .bias = spec->is_layer_norm ? bias(spec->module, width) : Handle(),
          .epsilon = spec->epsilon,
          .weight_offset = spec->weight_offset};
}

Handle BlockBuilder::table(const std::string& module, Role role, int64_t rows) {
  require(!options_.lora || !options_.lora->adapts(module),
          "LoRA's target_modules names {}, and Burnish puts no adapter on an embedding or a head. Name it in "
          "modules_to_save to train it fully.",
          module);
  return weights_.add(block_, {parameter(module, ".weight", role, rows, config_.hidden)});
}

Handle BlockBuilder::bias(const std::string& module, int64_t width) {
  return weights_.add(block_, {parameter(module, ".bias", Role::bias, width)});
}

}  // namespace burnish
