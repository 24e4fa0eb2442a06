#pragma once

#include <optional>

#include "burnish/core/safetensors.h"
#include "burnish/model/model.h"

namespace burnish {

/// What PEFT puts before a parameter's name in an adapter's file.
inline constexpr const char* adapter_prefix = "base_model.model.";

/// Loads a Hugging Face checkpoint, or random weights if there is none, and an optional PEFT adapter. The
/// rows of added tokens start at the mean of the others. New heads and adapters are initialised. Each rank
/// reads only its own part. Frozen matrices that the checkpoint has quantised stay so, and the rest are
/// decoded.
Model load_model(ModelConfig config, ModelOptions options, const std::optional<NamedTensors>& checkpoint,
                 const std::optional<NamedTensors>& adapter = {});

/// Returns one of `count` equal shares of a parameter's values, or of its bytes if it is quantised.
using WeightReader = std::function<Tensor(const Parameter& parameter, int64_t index, int64_t count)>;

/// For a model that was loaded on the meta device, reads what `load_model` would have given it, and holds one
/// parameter at a time. The arguments must outlive the reader.
WeightReader weight_reader(Model& model, const NamedTensors& checkpoint, const NamedTensors& adapter);

/// Loads the trained parameters from a saved model or adapter. Those files have no value head.
void load_trained_weights(const Model& model, const NamedTensors& tensors);

/// Starts the names of a module's parameters in a checkpoint, which also has the module's own files.
inline constexpr const char* module_prefix = "module.";

/// Loads a model on the general path.
Model load_model(std::shared_ptr<Module> module, const ModuleSpec& spec, const ModelOptions& options,
                 const NamedTensors& weights);

}  // namespace burnish
