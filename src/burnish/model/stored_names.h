#pragma once

// Parameters have the names that a loaded transformers model gives them. Its files may have others.

#include "burnish/model/config.h"
#include "burnish/model/weights.h"

namespace burnish {

/// The names of the tensors that hold one parameter in a file, each with an equal share of its rows. There
/// are several for a stack of experts that is stored by expert.
using StoredNames = std::vector<std::string>;

/// The name under which the family's checkpoints have a tensor of the loaded model.
std::string stored_name(const ModelConfig& config, const std::string& name);

/// All the ways in which a file may hold a parameter. Burnish writes the first.
std::vector<StoredNames> stored_layouts(const ModelConfig& config, const Parameter& parameter);

/// Whether a stored or loaded tensor belongs to one of the config's `kept_modules`.
bool is_kept(const ModelConfig& config, const std::string& name);

}  // namespace burnish
