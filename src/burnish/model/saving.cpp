#include "burnish/model/saving.h"

#include "burnish/core/numbers.h"
#include "burnish/model/pretrained.h"
#include "burnish/model/stored_names.h"

namespace burnish {
namespace {

SlicedTensor unmerged(const Model& model, const Parameter& parameter, std::string name,
                      at::ScalarType dtype) {
  return {std::move(name),
          parameter.shape(),
          dtype,
          {model.weights().slice(parameter)},
          [&](const std::vector<Tensor>& full_tensors) {
            return exact_value(model, parameter, full_tensors.front());
          }};
}

/// The value, or the exact one that it was rounded from if it has not been changed since.
Tensor exact_or(const Tensor& original, const Tensor& value) {
  return original.defined() && original.to(value.scalar_type()).equal(value.to(at::kCPU)) ? original : value;
}

/// What one of `count` parts of a parameter was rounded from, if it was.
Tensor unrounded(const Model& model, const Parameter& parameter, int64_t index = 0, int64_t count = 1) {
  const auto found = model.unrounded_weights.find(parameter.name);
  if (found == model.unrounded_weights.end()) return {};
  const std::vector<Tensor>& parts = found->second;
  if (std::ssize(parts) == count) return parts[index];
  return count == 1 ? at::cat(parts).view(parameter.shape()) : parts[0].flatten(0, 1).chunk(count)[index];
}

/// What an adapter adds to some of a parameter's rows, before its scale. PEFT's B interleaves the experts.
Tensor adapter_change(const Parameter& parameter, Range rows, const Tensor& up, const Tensor& down) {
  if (parameter.role != Role::experts) return parameter.transposed ? up.mm(down).t() : up.mm(down);
  const int64_t experts = parameter.shape().front();
  const int64_t outputs = up.size(0);
  const Range own{rows.first / outputs, divide_up(rows.end, outputs)};
  const Tensor change =
      own.of(up.unflatten(1, {-1, experts}).permute({2, 0, 1})).bmm(own.of(down.unflatten(0, {experts, -1})));
  return rows.shifted(-own.first * outputs).of(change.flatten(0, 1));
}

/// One of the tensors that hold a parameter.
SlicedTensor stored_part(const Model& model, const Parameter& parameter, const StoredNames& names,
                         int64_t index, at::ScalarType dtype, bool merges) {
  const Weights& weights = model.weights();
  const Parameter part = parameter.part(index, std::ssize(names));
  const Range rows = Range{0, part.rows}.shifted(index * part.rows);
  const auto original = [&model, &parameter, index, count = std::ssize(names)] {
    return unrounded(model, parameter, index, count);
  };
  const auto base_value = [part, original](const std::vector<Tensor>& full_tensors) {
    return part.is_quantized() ? decoded(part, full_tensors[0].to(at::kCPU))
                               : exact_or(original(), full_tensors[0]);
  };
  SlicedTensor tensor{names[index], part.shape(), dtype, {weights.slice(part)}, base_value};
  if (!merges || parameter.adapter.module.empty()) return tensor;
  const Parameter& up = *weights.find(parameter.adapter.module + ".lora_B.weight");
  const Parameter& down = *weights.find(parameter.adapter.module + ".lora_A.weight");
  tensor.slices.insert(tensor.slices.end(), {weights.slice(up), weights.slice(down)});
  if (const Parameter* magnitude = weights.find(parameter.adapter.module + ".lora_magnitude_vector"))
    tensor.slices.push_back(weights.slice(*magnitude));
  tensor.make = [&, rows, base_value](const std::vector<Tensor>& full_tensors) {
    const auto on_host = [](const Tensor& value) { return value.to(at::kCPU, at::kFloat); };
    const Tensor base = on_host(base_value(full_tensors));
    const Tensor change = adapter_change(parameter, rows, on_host(exact_value(model, up, full_tensors[1])),
                                         on_host(exact_value(model, down, full_tensors[2])));
    Tensor merged = base.add(change.view_as(base), parameter.adapter.scale);
    if (full_tensors.size() == 3) return merged;
    const int64_t inputs = parameter.transposed ? 0 : 1;
    return merged.mul_(on_host(full_tensors[3]).unsqueeze(inputs) / merged.norm(2, inputs, /*keepdim=*/true));
  };
  return tensor;
}

/// Makes a result of `stored_part` take its inputs from `read`, and not from the model's slices.
void redirect(SlicedTensor& tensor, const Model& model, const Parameter& parameter, int64_t index,
              int64_t count, const WeightReader& read) {
  tensor.make = [&, index, count, read, make = tensor.make,
                 slices = std::exchange(tensor.slices, {})](const std::vector<Tensor>& /*full_tensors*/) {
    constexpr std::array endings{".lora_B.weight", ".lora_A.weight", ".lora_magnitude_vector"};
    std::vector<Tensor> inputs{read(parameter, index, count).view(slices[0].shape)};
    for (size_t at = 1; at < slices.size(); ++at) {
      const Parameter& factor = *model.weights().find(parameter.adapter.module + endings.at(at - 1));
      inputs.push_back(read(factor, 0, 1).view(slices[at].shape));
    }
    return make(inputs);
  };
}

void add_kept(std::vector<SlicedTensor>& tensors, const NamedTensors& kept, at::ScalarType dtype) {
  for (const auto& [name, value] : kept) {
    tensors.push_back({name,
                       value.sizes().vec(),
                       value.is_floating_point() ? dtype : value.scalar_type(),
                       {},
                       [copy = value](const std::vector<Tensor>& /*full_tensors*/) { return copy; }});
  }
}

}  // namespace

Tensor decoded(const Parameter& parameter, const Tensor& bytes) {
  const ops::Backend backend = bytes.is_cpu() ? ops::Backend::cpu : ops::Backend::plain;
  const Tensor values = ops::dequantize(backend, {parameter.quantized, bytes}, at::kFloat);
  return parameter.transposed ? values.t() : values.view(parameter.shape());
}

Tensor exact_value(const Model& model, const Parameter& parameter, const Tensor& value) {
  return exact_or(unrounded(model, parameter), value);
}

std::vector<SlicedFile> module_files(const Model& model, int64_t shard_bytes, int64_t writers) {
  std::vector<SlicedTensor> tensors;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (parameter.trainable)
      tensors.push_back(unmerged(model, parameter, module_prefix + parameter.name, at::kFloat));
  }
  return split_into_files("state-weights", std::move(tensors), shard_bytes, writers);
}

std::vector<SlicedFile> model_files(const Model& model, at::ScalarType dtype, int64_t shard_bytes,
                                    int64_t writers, bool merges, const WeightReader& read) {
  std::vector<SlicedTensor> tensors;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (parameter.is_lora() || parameter.role == Role::value_head) continue;
    const StoredNames names = stored_layouts(model.config(), parameter).front();
    for (int64_t index = 0; index < std::ssize(names); ++index) {
      tensors.push_back(stored_part(model, parameter, names, index, dtype, merges));
      if (read) redirect(tensors.back(), model, parameter, index, std::ssize(names), read);
    }
  }
  add_kept(tensors, model.kept_weights, dtype);
  std::vector<SlicedFile> files = split_into_files("model", std::move(tensors), shard_bytes, writers);
  if (files.size() == 1) {
    files.front().name = "model.safetensors";
    return files;
  }
  Json weight_map;
  int64_t total_bytes = 0;
  for (const SlicedFile& file : files) {
    for (const SlicedTensor& tensor : file.tensors) {
      weight_map[tensor.name] = file.name;
      total_bytes += tensor.bytes();
    }
  }
  const Json index{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}};
  files.push_back({.name = "model.safetensors.index.json", .text = index.dump(2) + "\n"});
  return files;
}

std::vector<SlicedFile> adapter_files(const Model& model) {
  require(model.options().lora.has_value(), "The model has no adapter to save.");
  std::vector<SlicedTensor> tensors;
  const auto add = [&](const std::string& name, const Parameter& parameter) {
    tensors.push_back(unmerged(model, parameter, adapter_prefix + name, at::kFloat));
  };
  for (const Parameter& parameter : model.weights().parameters()) {
    // The base model has no rows for added tokens, so the adapter must carry them.
    const bool is_grown = parameter.role == Role::embedding && model.has_added_tokens();
    if (!parameter.in_adapter && !is_grown) continue;
    add(parameter.name, parameter);
    if (parameter.role == Role::embedding && model.has_tied_head()) {
      add(std::string(language_head_name) + ".weight", parameter);
    }
  }
  add_kept(tensors, model.kept_adapter_weights, at::kFloat);
  return {{"adapter_model.safetensors", tensors}};
}

}  // namespace burnish
