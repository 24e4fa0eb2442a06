#include "burnish/core/slice.h"

#include "burnish/core/error.h"
#include "burnish/core/numbers.h"

namespace burnish {

Tensor Slice::select(const Tensor& full) const {
  const Tensor stored_as = transposed ? full.t() : full.dim() == 2 ? full : full.flatten();
  const int64_t width = stored_as.dim() == 2 ? stored_as.size(1) : 1;
  const Tensor rows = stored_as.slice(0, first / width, divide_up(first + values.numel(), width));
  return rows.reshape({-1}).narrow(0, first % width, values.numel());
}

Tensor Slice::shaped(const Tensor& all) const {
  return transposed ? all.view({shape[1], shape[0]}).t() : all.view(shape);
}

std::vector<SlicedFile> split_into_files(std::string_view stem, std::vector<SlicedTensor> tensors,
                                         int64_t max_bytes, int64_t writers) {
  int64_t total = 0;
  for (const SlicedTensor& tensor : tensors) total += tensor.bytes();
  const int64_t share = divide_up(total, writers);
  std::vector<SlicedFile> files(1);
  int64_t filled = 0;
  for (SlicedTensor& tensor : tensors) {
    const bool is_full = writers > 1 && filled >= share;
    if (filled > 0 && (is_full || filled + tensor.bytes() > max_bytes)) {
      files.emplace_back();
      filled = 0;
    }
    filled += tensor.bytes();
    files.back().tensors.push_back(std::move(tensor));
  }
  for (size_t index = 0; index < files.size(); ++index) {
    files[index].name = fmt::format("{}-{:05}-of-{:05}.safetensors", stem, index + 1, files.size());
  }
  return files;
}

std::vector<PendingFile> as_pending(const std::vector<SlicedFile>& files) {
  std::vector<PendingFile> pending;
  for (const SlicedFile& file : files) {
    PendingFile& one = pending.emplace_back(PendingFile{.name = file.name, .text = file.text});
    for (const SlicedTensor& tensor : file.tensors) {
      std::vector<Tensor> full_tensors;
      for (const Slice& slice : tensor.slices) full_tensors.push_back(slice.shaped(slice.values));
      one.tensors.push_back({tensor.name, tensor.shape, tensor.dtype,
                             [make = tensor.make, full_tensors] { return make(full_tensors); }});
    }
  }
  return pending;
}

}  // namespace burnish
