#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "burnish/core/tensor.h"

namespace burnish {

using NamedTensors = std::map<std::string, Tensor>;

/// The tensors of some safetensors files. They map the files, so only what is read takes memory.
NamedTensors read_safetensors(const std::vector<std::filesystem::path>& files);

/// The tensors in the bytes [size] uint8 of one file, as views where they are aligned.
NamedTensors parse_safetensors(const Tensor& bytes);

/// A tensor to write. `make` is called just before writing, so saving holds one tensor at a time.
struct PendingTensor {
  std::string name;
  std::vector<int64_t> shape;
  at::ScalarType dtype = at::kFloat;
  std::function<Tensor()> make;

  int64_t bytes() const;
};

/// Writes a temporary file and renames it, so a failure leaves the old file intact.
void write_safetensors(const std::filesystem::path& file, const std::vector<PendingTensor>& tensors);

/// A safetensors file, or a text file if it has no tensors.
struct PendingFile {
  std::string name;
  std::vector<PendingTensor> tensors;
  std::string text;
};

void write_files(const std::filesystem::path& folder, const std::vector<PendingFile>& files);

}  // namespace burnish
