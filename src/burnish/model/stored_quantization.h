#pragma once

// Quantised weights in a checkpoint, in the layouts of bitsandbytes and of block FP8. Each is a tensor of
// codes under the weight's own name, and further tensors whose names start with that.

#include "burnish/core/safetensors.h"
#include "burnish/ops/quantized.h"

namespace burnish {

/// The format of each weight that is quantised, by its name.
std::map<std::string, ops::QuantFormat> stored_formats(const NamedTensors& tensors);

/// Whether the tensor is one of the further ones.
bool is_quantization_state(const std::string& name);

/// Reads a quantised weight. One with three dimensions is split into `parts`.
ops::QuantizedMatrix read_quantized(const NamedTensors& tensors, const std::string& name, int64_t parts = 1);

/// A weight's values, which are decoded to float32 if it is quantised.
Tensor read_values(const NamedTensors& tensors, const std::string& name);

/// The tensors that a checkpoint would have for a matrix of one part. They are views of it.
NamedTensors as_stored(const ops::QuantizedMatrix& part, const std::string& name);

}  // namespace burnish
