#pragma once

#include "burnish/core/safetensors.h"

namespace burnish {

/// One rank's shard of a tensor: a range of its elements, which may be all or none.
struct Slice {
  std::vector<int64_t> shape;  ///< The full tensor's shape, as files store it.
  bool transposed = false;     ///< Whether the elements are in column-major order.
  int64_t first = 0;
  Tensor values;         ///< A flat view of the rank's buffer.
  bool is_copy = false;  ///< Whether it duplicates a tied weight that another pipeline stage owns.

  /// Selects this rank's elements of the full tensor. Only the rows that hold them are read.
  Tensor select(const Tensor& full) const;

  void fill(const Tensor& full) const { values.copy_(select(full)); }

  /// Views all the elements in `shape`.
  Tensor shaped(const Tensor& all) const;
};

/// A tensor to write. `make` computes it from the full tensors of `slices`.
struct SlicedTensor {
  std::string name;
  std::vector<int64_t> shape;
  at::ScalarType dtype = at::kFloat;
  std::vector<Slice> slices;
  std::function<Tensor(const std::vector<Tensor>&)> make = [](const auto& full_tensors) {
    return full_tensors.front();
  };

  int64_t bytes() const { return PendingTensor{.shape = shape, .dtype = dtype}.bytes(); }
};

/// A `PendingFile` whose tensors may be sharded.
struct SlicedFile {
  std::string name;
  std::vector<SlicedTensor> tensors;
  std::string text;
};

/// Divides tensors among files named `<stem>-0000K-of-0000N.safetensors`, each of at most about `max_bytes`.
/// Each of the `writers` gets a file if there are enough tensors.
std::vector<SlicedFile> split_into_files(std::string_view stem, std::vector<SlicedTensor> tensors,
                                         int64_t max_bytes, int64_t writers);

/// For a model that is not distributed, whose slices are full tensors.
std::vector<PendingFile> as_pending(const std::vector<SlicedFile>& files);

}  // namespace burnish
