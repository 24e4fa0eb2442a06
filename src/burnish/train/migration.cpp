#include "burnish/train/migration.h"

#include "burnish/model/pretrained.h"

namespace burnish {

void add_untrained_vocabulary(Archived& checkpoint, const Model& policy, const Mesh& mesh) {
  if (!policy.options().lora) return;
  const auto has_part = [&](const std::string& part) {
    return Archive::loading(checkpoint)[part].has_tensors();
  };
  for (const Parameter& parameter : policy.weights().parameters()) {
    const std::string& name = parameter.name;
    if (!parameter.trainable || parameter.role != Role::vocabulary ||
        checkpoint.tensors.contains(adapter_prefix + name))
      continue;
    const Tensor weight = mesh.whole(policy.weights().slice(parameter))
                              .to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    const Tensor zeros = at::zeros_like(weight);
    checkpoint.tensors[adapter_prefix + name] = weight;
    for (const char* part : {"reference.weight", "reward_model.weight", "reward_reference.weight"}) {
      if (has_part(part)) checkpoint.tensors.emplace(fmt::format("{}.{}", part, name), weight);
    }
    for (const std::string model : {"policy", "reward_model"}) {
      if (!has_part(model) ||
          !checkpoint.tensors.emplace(fmt::format("{}.first_moment.{}", model, name), zeros).second)
        continue;
      checkpoint.tensors.emplace(fmt::format("{}.second_moment.{}", model, name), zeros);
      checkpoint.values[model + ".missed_updates"][name] =
          key_or<int64_t>(checkpoint.values, (model + ".updates").c_str(), 0);
    }
  }
}

}  // namespace burnish
