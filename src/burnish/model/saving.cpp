#include "burnish/model/saving.h"

#include "burnish/model/pretrained.h"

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

SlicedTensor merged(const Model& model, const Parameter& parameter, at::ScalarType dtype) {
  SlicedTensor tensor = unmerged(model, parameter, parameter.name, dtype);
  const Weights& weights = model.weights();
  const std::string module = parameter.name.substr(0, parameter.name.rfind('.'));
  const std::array parts{&parameter, weights.find(module + ".lora_B.weight"),
                         weights.find(module + ".lora_A.weight")};
  if (parameter.role != Role::matrix || parts[1] == nullptr) return tensor;
  tensor.slices = {weights.slice(*parts[0]), weights.slice(*parts[1]), weights.slice(*parts[2])};
  tensor.make = [&model, parts](const std::vector<Tensor>& full_tensors) {
    const auto on_host = [&](size_t part) {
      return exact_value(model, *parts.at(part), full_tensors[part]).to(at::kCPU, at::kFloat);
    };
    const Tensor change = at::mm(on_host(1), on_host(2));
    return on_host(0).add(parts[0]->transposed ? change.t() : change, model.options().lora->scale());
  };
  return tensor;
}

}  // namespace

Tensor exact_value(const Model& model, const Parameter& parameter, const Tensor& value) {
  const auto original = model.unrounded_weights.find(parameter.name);
  if (original == model.unrounded_weights.end()) return value;
  return original->second.to(value.scalar_type()).equal(value.to(at::kCPU)) ? original->second : value;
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
                                    int64_t writers) {
  std::vector<SlicedTensor> tensors;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.is_lora() && parameter.role != Role::value_head)
      tensors.push_back(merged(model, parameter, dtype));
  }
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
  return {{"adapter_model.safetensors", tensors}};
}

}  // namespace burnish
