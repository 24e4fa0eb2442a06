#pragma once

#include "burnish/core/slice.h"
#include "burnish/model/pretrained.h"

// These describe a model's files. The weights are read only when the files are written.

namespace burnish {

/// `model.safetensors` or, past `shard_bytes` or for several `writers`, shards and their index, with any
/// adapter merged in if `merges`. Quantised weights are decoded. With `read`, the weights come from that.
std::vector<SlicedFile> model_files(const Model& model, at::ScalarType dtype, int64_t shard_bytes,
                                    int64_t writers = 1, bool merges = true, const WeightReader& read = {});

/// PEFT's `adapter_model.safetensors`.
std::vector<SlicedFile> adapter_files(const Model& model);

/// A module's trained parameters in float32, for a checkpoint. Whoever made the module saves it for others.
std::vector<SlicedFile> module_files(const Model& model, int64_t shard_bytes, int64_t writers);

/// A quantised parameter's values in float32, from all its bytes.
Tensor decoded(const Parameter& parameter, const Tensor& bytes);

/// The parameter's value, or the exact one that it was rounded from if it has not been changed since.
Tensor exact_value(const Model& model, const Parameter& parameter, const Tensor& value);

}  // namespace burnish
