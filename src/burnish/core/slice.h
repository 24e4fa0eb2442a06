#pragma once

#include "burnish/core/safetensors.h"

namespace burnish {

/// One rank's consecutive elements of a vector or a matrix. They may be all of it, or none.
struct Slice {
  std::vector<int64_t> shape;  ///< Of the whole, as files hold it.
  bool transposed = false;     ///< Whether the elements are counted down its columns.
  int64_t first = 0;
  Tensor values;         ///< A flat, live view.
  bool is_copy = false;  ///< Whether another stage of a pipeline has the same, and answers for it.

  /// This rank's elements of `whole`. Only the rows that hold them are read.
  Tensor cut(const Tensor& whole) const;

  void fill(const Tensor& whole) const { values.copy_(cut(whole)); }

  /// A view of all the elements, in `shape`.
  Tensor shaped(const Tensor& all) const;
};

/// A tensor to write, which is made from the wholes of some slices.
struct SlicedTensor {
  std::string name;
  std::vector<int64_t> shape;
  at::ScalarType dtype = at::kFloat;
  std::vector<Slice> slices;
  std::function<Tensor(const std::vector<Tensor>&)> make = [](const auto& wholes) { return wholes.front(); };

  int64_t bytes() const { return PendingTensor{.shape = shape, .dtype = dtype}.bytes(); }
};

/// As `PendingFile`.
struct SlicedFile {
  std::string name;
  std::vector<SlicedTensor> tensors;
  std::string text;
};

/// Files named `<stem>-0000K-of-0000N.safetensors`, of at most about `most_bytes`, with work for each of the
/// `writers` if there are enough tensors.
std::vector<SlicedFile> fill_files(std::string_view stem, std::vector<SlicedTensor> tensors,
                                   int64_t most_bytes, int64_t writers);

/// For a rank whose slices are all whole.
std::vector<PendingFile> as_pending(const std::vector<SlicedFile>& files);

}  // namespace burnish
