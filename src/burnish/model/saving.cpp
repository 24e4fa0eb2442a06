#include "burnish/model/saving.h"

#include "burnish/model/pretrained.h"

namespace burnish {
namespace {

/// The parameter's value, or the exact one that it was rounded from if it has not been changed since.
Tensor exact_value(const Model& model, const Parameter& parameter) {
  Tensor value = model.weights().value(parameter);
  const auto original = model.originals.find(parameter.name);
  if (original == model.originals.end()) return value;
  return original->second.to(value.scalar_type()).equal(value.to(at::kCPU)) ? original->second : value;
}

Tensor merged_value(const Model& model, const Parameter& parameter) {
  const std::string module = parameter.name.substr(0, parameter.name.rfind('.'));
  const Parameter* down = model.weights().find(module + ".lora_A.weight");
  if (parameter.role != Role::matrix || down == nullptr) return exact_value(model, parameter);
  const auto on_host = [&](const Parameter& one) { return exact_value(model, one).to(at::kCPU, at::kFloat); };
  const Tensor change = at::mm(on_host(*model.weights().find(module + ".lora_B.weight")), on_host(*down));
  return on_host(parameter).add(parameter.transposed ? change.t() : change, model.options().lora->scale());
}

std::vector<std::vector<PendingTensor>> model_shards(const Model& model, at::ScalarType dtype,
                                                     int64_t shard_bytes) {
  std::vector<std::vector<PendingTensor>> shards(1);
  int64_t filled = 0;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (parameter.is_lora() || parameter.role == Role::value_head) continue;
    PendingTensor tensor{parameter.name, model.weights().value(parameter).sizes().vec(), dtype,
                         [&] { return merged_value(model, parameter); }};
    if (filled > 0 && filled + tensor.bytes() > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    filled += tensor.bytes();
    shards.back().push_back(std::move(tensor));
  }
  return shards;
}

}  // namespace

std::vector<PendingFile> model_files(const Model& model, at::ScalarType dtype, int64_t shard_bytes) {
  const auto shards = model_shards(model, dtype, shard_bytes);
  if (shards.size() == 1) return {{"model.safetensors", shards.front()}};
  std::vector<PendingFile> files;
  Json weight_map;
  int64_t total_bytes = 0;
  for (const std::vector<PendingTensor>& shard : shards) {
    files.push_back(
        {fmt::format("model-{:05}-of-{:05}.safetensors", files.size() + 1, shards.size()), shard});
    for (const PendingTensor& tensor : shard) {
      weight_map[tensor.name] = files.back().name;
      total_bytes += tensor.bytes();
    }
  }
  const Json index{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}};
  files.push_back({.name = "model.safetensors.index.json", .text = index.dump(2) + "\n"});
  return files;
}

std::vector<PendingFile> adapter_files(const Model& model) {
  require(model.options().lora.has_value(), "The model has no adapter to save.");
  std::vector<PendingTensor> tensors;
  const auto add = [&](const std::string& name, const Parameter& parameter) {
    tensors.push_back({adapter_prefix + name, model.weights().value(parameter).sizes().vec(), at::kFloat,
                       [&model, &parameter] { return exact_value(model, parameter); }});
  };
  for (const Parameter& parameter : model.weights().parameters()) {
    // The base model has no rows for added tokens, so the adapter must carry them.
    const bool is_grown = parameter.role == Role::vocabulary && model.has_added_tokens();
    if (!parameter.in_adapter && !is_grown) continue;
    add(parameter.name, parameter);
    if (parameter.role == Role::vocabulary && model.config().tied && model.heads().language()) {
      add(std::string(language_head_name) + ".weight", parameter);
    }
  }
  return {{"adapter_model.safetensors", tensors}};
}

}  // namespace burnish
