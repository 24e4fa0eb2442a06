#pragma once

#include <filesystem>

#include "burnish/model/model.h"

namespace burnish {

/// Writes `model.safetensors` or, past `shard_bytes`, shards and their index, with any adapter merged in.
/// Weight files of an earlier model in the folder go once the new ones are whole.
void save_model(const Model& model, const std::filesystem::path& folder, at::ScalarType dtype,
                int64_t shard_bytes);

/// Writes PEFT's `adapter_model.safetensors`.
void save_adapter(const Model& model, const std::filesystem::path& folder);

}  // namespace burnish
