#include "burnish/model/stored_names.h"

#include <algorithm>
#include <span>

namespace burnish {
namespace {

StoredNames names_by_expert(const CheckpointNames& names, const Parameter& stack, const std::string& name) {
  const std::string module = name.substr(0, name.rfind('.'));
  const std::span<const std::string> all(names.expert_modules);
  const auto parts = name.ends_with("gate_up_proj") ? all.first(2) : all.last(1);
  StoredNames each;
  for (int64_t expert = 0; expert < stack.shape().front(); ++expert) {
    for (const std::string& part : parts)
      each.push_back(fmt::format("{}.{}.{}.weight", module, expert, part));
  }
  return each;
}

}  // namespace

std::string stored_name(const ModelConfig& config, const std::string& name) {
  for (const auto& [loaded, stored] : config.checkpoint.renames) {
    const size_t place = ("." + name).find("." + loaded);
    if (place != std::string::npos) return std::string(name).replace(place, loaded.size(), stored);
  }
  return name;
}

std::vector<StoredNames> stored_layouts(const ModelConfig& config, const Parameter& parameter) {
  std::vector<std::string> names{stored_name(config, parameter.name), parameter.name};
  // A checkpoint of the base model alone lacks the first part of each name.
  for (const std::string& name : std::vector(names)) {
    if (parameter.name.starts_with(config.base_model_prefix))
      names.push_back(name.substr(name.find('.') + 1));
  }
  std::vector<StoredNames> layouts;
  for (const std::string& name : names) {
    layouts.push_back({name});
    if (parameter.role != Role::experts) continue;
    layouts.insert(layouts.end() - (config.checkpoint.stacks_experts ? 0 : 1),
                   names_by_expert(config.checkpoint, parameter, name));
  }
  return layouts;
}

bool is_kept(const ModelConfig& config, const std::string& name) {
  return std::ranges::any_of(config.checkpoint.kept_modules, [&](const std::string& module) {
    return name.starts_with(module + ".") || name.starts_with("model." + module + ".");
  });
}

}  // namespace burnish
