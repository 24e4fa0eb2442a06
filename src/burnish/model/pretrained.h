#pragma once

#include <optional>

#include "burnish/core/safetensors.h"
#include "burnish/model/model.h"

namespace burnish {

/// What PEFT puts before a parameter's name in an adapter's file.
inline constexpr const char* adapter_prefix = "base_model.model.";

/// A model with the weights of a Hugging Face checkpoint, or random ones if there is none, and those of a
/// PEFT adapter if there is one. New tokens' rows start at the mean of the old, and new heads and adapters
/// afresh. A rank reads only its own part.
Model load_model(ModelConfig config, const ModelOptions& options,
                 const std::optional<NamedTensors>& checkpoint,
                 const std::optional<NamedTensors>& adapter = {});

/// Sets each parameter that trains from the tensors of the model's or its adapter's files, which have no
/// value head.
void load_trained_weights(const Model& model, const NamedTensors& tensors);

}  // namespace burnish
