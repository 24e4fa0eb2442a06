#pragma once

#include "burnish/core/safetensors.h"
#include "burnish/model/model.h"

// A model's weights as files for `write_files`. They read the model as they are written.

namespace burnish {

/// `model.safetensors` or, past `shard_bytes`, shards and their index, with any adapter merged in.
std::vector<PendingFile> model_files(const Model& model, at::ScalarType dtype, int64_t shard_bytes);

/// PEFT's `adapter_model.safetensors`.
std::vector<PendingFile> adapter_files(const Model& model);

}  // namespace burnish
