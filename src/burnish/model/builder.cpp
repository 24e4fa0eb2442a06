#include "burnish/model/builder.h"

#include <c10/util/accumulate.h>

#include "burnish/model/stored_names.h"

namespace burnish {

bool BlockBuilder::is_saved_with_adapter(const std::string& module) const {
  if (!options_.lora) return false;
  const bool is_also_head = config_.tied && module == config_.embedding_module();
  return module == score_head_name || options_.lora->saves(module) ||
         (is_also_head && options_.lora->saves(language_head_name));
}

Parameter BlockBuilder::parameter(const std::string& module, const std::string& suffix, Role role,
                                  int64_t rows, int64_t columns) const {
  Parameter parameter{.name = module + suffix, .role = role, .rows = rows, .columns = columns};
  if (module == value_head_name) parameter.role = Role::value_head;
  parameter.in_adapter = parameter.is_lora() || is_saved_with_adapter(module);
  const bool may_train = !options_.lora || parameter.in_adapter || parameter.role == Role::value_head;
  parameter.trainable = options_.trainable && may_train && !options_.frozen.contains(parameter.name);
  return parameter;
}

Parameter BlockBuilder::shaped_parameter(const std::string& name, Role role,
                                         const std::vector<int64_t>& shape) const {
  const size_t dot = name.rfind('.');
  const int64_t columns = role == Role::bias ? 0 : shape.back();
  Parameter shaped = parameter(name.substr(0, dot), name.substr(dot), role,
                               c10::multiply_integers(shape) / std::max<int64_t>(columns, 1), columns);
  shaped.module_shape = shape;
  return shaped;
}

std::vector<Linear::Adapters> BlockBuilder::adapters(const LinearSpec& spec) {
  if (!options_.lora) return {};
  const LoraOptions& lora = *options_.lora;
  struct Stack {
    int64_t rank;
    double scale;
    std::vector<Range> columns;
    std::vector<Parameter> downs, ups;
  };
  std::vector<Stack> stacks;
  Range columns;
  for (const LinearSpec::Module& module : spec.modules) {
    columns = {columns.end, columns.end + module.outputs};
    const std::string name = full_name(module.name);
    if (!lora.adapts(name)) continue;
    const int64_t rank = lora.rank(name);
    Parameter down = parameter(name, ".lora_A.weight", Role::lora_down, rank, spec.inputs);
    Parameter up = parameter(name, ".lora_B.weight", Role::lora_up, module.outputs, rank);
    if (stacks.empty() || rank != stacks.back().rank || lora.scale(name) != stacks.back().scale ||
        down.trainable != stacks.back().downs.back().trainable ||
        up.trainable != stacks.back().ups.back().trainable) {
      stacks.push_back({rank, lora.scale(name)});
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
                   .rank = stack.rank,
                   .scale = static_cast<float>(stack.scale),
                   .dropout = static_cast<float>(lora.lora_dropout),
                   .first_dropout_site = next_dropout_site_});
    next_dropout_site_ += all.back().size();
  }
  return all;
}

void BlockBuilder::count_product(BlockSizes& sizes, Handle matrix, int64_t elements) const {
  sizes.forward_flops += 2 * elements;
  sizes.recompute_flops += 2 * elements;
  if (weights_.trains(matrix)) sizes.weight_gradient_flops += 2 * elements;
}

BlockSizes BlockBuilder::sizes_of(const Linear& linear) const {
  BlockSizes sizes{.base_flops = 2 * linear.inputs * linear.outputs,
                   .largest_matrix = {linear.outputs, linear.inputs}};
  for (const Linear::Piece& piece : linear.pieces)
    count_product(sizes, piece.weight, linear.inputs * piece.columns.size());
  for (const Linear::Adapters& stack : linear.adapters) {
    for (const Range columns : stack.columns) {
      count_product(sizes, stack.down, stack.rank * linear.inputs);
      count_product(sizes, stack.up, stack.rank * columns.size());
    }
  }
  for (const auto& dora : linear.doras) {
    const BlockSizes own = sizes_of(dora->adapted);
    sizes.forward_flops += own.forward_flops;
    sizes.recompute_flops += own.recompute_flops;
    sizes.weight_gradient_flops +=
        own.weight_gradient_flops + (weights_.trains(dora->magnitude) ? own.forward_flops : 0);
  }
  return sizes;
}

void BlockBuilder::choose_format(Parameter& matrix, bool quantizes) const {
  if (matrix.trainable || matrix.in_adapter || matrix.columns % ops::decoded_run != 0) return;
  ops::QuantFormat format;
  if (quantizes && options_.quantization &&
      !options_.quantization->skip_modules.contains(matrix.name.substr(0, matrix.name.rfind('.'))))
    format = options_.quantization->format();
  if (!options_.stored_formats.empty()) {
    for (const StoredNames& names : stored_layouts(config_, matrix)) {
      if (options_.stored_formats.contains(names.front())) format = options_.stored_formats.at(names.front());
    }
  }
  if (format.type != ops::QuantType::none)
    matrix.quantized = ops::quantized_layout(format, matrix.rows / matrix.matrices(), matrix.columns);
}

Dora BlockBuilder::dora(const LinearSpec& spec, const LinearSpec::Module& module, const Parameter& matrix,
                        int64_t first_column) {
  const std::string name = full_name(module.name);
  // transformers gives it weight decay, which only matrices take here.
  Parameter magnitude = parameter(name, ".lora_magnitude_vector", Role::magnitude, 1, module.outputs);
  magnitude.module_shape = {module.outputs};
  const Range columns{0, module.outputs};
  Dora dora{.columns = columns.shifted(first_column),
            .base = {spec.inputs, module.outputs, {{columns, weights_.add(block_, {matrix})}}},
            .bias = spec.bias ? bias(name, module.outputs) : Handle(),
            .magnitude = weights_.add(block_, {magnitude})};
  LinearSpec alone = spec;
  alone.modules = {module};
  dora.adapted = dora.base;
  dora.adapted.adapters = adapters(alone);
  dora.dropout = std::exchange(dora.adapted.adapters.front().dropout, 0);
  dora.dropout_site = dora.adapted.adapters.front().first_dropout_site;
  return dora;
}

Linear BlockBuilder::linear(const LinearSpec& spec, bool quantizes) {
  const int64_t inputs = spec.inputs;
  const bool uses_dora = options_.lora && options_.lora->use_dora;
  Linear linear{.inputs = inputs};
  if (!uses_dora) linear.adapters = adapters(spec);
  std::vector<Parameter> matrices;
  std::vector<Parameter> biases;
  int64_t first = 0;
  const auto finish_piece = [&] {
    if (matrices.empty()) return;
    linear.pieces.push_back({.columns = {first, linear.outputs},
                             .weight = weights_.add(block_, matrices),
                             .bias = spec.bias ? weights_.add(block_, biases) : Handle()});
    matrices.clear();
    biases.clear();
  };
  for (const LinearSpec::Module& module : spec.modules) {
    const std::string name = full_name(module.name);
    Parameter matrix = parameter(name, ".weight", Role::matrix, module.outputs, inputs);
    matrix.transposed = spec.transposed;
    choose_format(matrix, quantizes);
    const bool is_adapted = options_.lora && options_.lora->adapts(name);
    if (is_adapted) matrix.adapter = {name, options_.lora->scale(name)};
    Parameter bias_parameter = parameter(name, ".bias", Role::bias, module.outputs);
    if (is_adapted && uses_dora) {
      finish_piece();
      linear.doras.push_back(std::make_shared<const Dora>(dora(spec, module, matrix, linear.outputs)));
    } else {
      if (!matrices.empty() && (matrix.is_quantized() || matrices.back().is_quantized() ||
                                matrix.trainable != matrices.back().trainable ||
                                bias_parameter.trainable != biases.back().trainable)) {
        finish_piece();
      }
      if (matrices.empty()) first = linear.outputs;
      matrices.push_back(std::move(matrix));
      biases.push_back(std::move(bias_parameter));
    }
    linear.outputs += module.outputs;
  }
  finish_piece();
  linear.sizes = sizes_of(linear);
  return linear;
}

GroupedLinear BlockBuilder::grouped_linear(const GroupedLinearSpec& spec) {
  Parameter stack =
      shaped_parameter(full_name(spec.parameter), Role::experts, {spec.experts, spec.outputs, spec.inputs});
  GroupedLinear linear{
      .experts = spec.experts,
      .inputs = spec.inputs,
      .outputs = spec.outputs,
      .sizes = {.base_flops = 2 * spec.inputs * spec.outputs, .largest_matrix = {spec.outputs, spec.inputs}}};
  if (options_.lora && options_.lora->adapts_parameter(stack.name)) {
    const LoraOptions& lora = *options_.lora;
    // PEFT wraps the module once for each of its parameters, so the first one's adapter is inside the
    // second's.
    const std::string module = stack.name.substr(0, stack.name.rfind('.'));
    const bool is_inner = !stack.name.ends_with(".down_proj") && lora.adapts_parameter(module + ".down_proj");
    stack.adapter = {is_inner ? module + ".base_layer" : module, lora.scale(stack.name)};
    const int64_t rank = lora.rank(stack.name);
    Parameter up =
        parameter(stack.adapter.module, ".lora_B.weight", Role::lora_up, rank * spec.experts, spec.outputs);
    up.transposed = true;
    linear.down = weights_.add(block_, {parameter(stack.adapter.module, ".lora_A.weight", Role::lora_down,
                                                  spec.experts * rank, spec.inputs)});
    linear.up = weights_.add(block_, {up});
    linear.scale = static_cast<float>(stack.adapter.scale);
    count_product(linear.sizes, linear.down, rank * spec.inputs);
    count_product(linear.sizes, linear.up, rank * spec.outputs);
  }
  choose_format(stack, /*quantizes=*/true);
  linear.weight = weights_.add(block_, {stack});
  count_product(linear.sizes, linear.weight, spec.inputs * spec.outputs);
  return linear;
}

Handle BlockBuilder::tensor(const std::string& name, Role role, const std::vector<int64_t>& shape) {
  return weights_.add(block_, {shaped_parameter(full_name(name), role, shape)});
}

Norm BlockBuilder::norm(const std::optional<NormSpec>& spec, int64_t width) {
  if (!spec) return {};
  const Role role = spec->weight_offset == 0 ? Role::norm_weight : Role::bias;  // The gain starts at 1.
  return {.weight = weights_.add(block_, {parameter(full_name(spec->module), ".weight", role, width)}),
          .bias = spec->is_layer_norm ? bias(full_name(spec->module), width) : Handle(),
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
