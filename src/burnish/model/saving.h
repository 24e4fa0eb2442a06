#pragma once

#include "burnish/core/slice.h"
#include "burnish/model/model.h"

// These describe a model's files. The weights are read only when the files are written.

namespace burnish {

/// `model.safetensors` or, past `shard_bytes` or for several `writers`, shards and their index, with any
/// adapter merged in.
std::vector<SlicedFile> model_files(const Model& model, at::ScalarType dtype, int64_t shard_bytes,
                                    int64_t writers = 1);

/// PEFT's `adapter_model.safetensors`.
std::vector<SlicedFile> adapter_files(const Model& model);

}  // namespace burnish
