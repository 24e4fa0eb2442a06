#pragma once

#include <map>
#include <span>
#include <tuple>

#include "burnish/model/model.h"

namespace burnish {

/// The activations of a rollout, with a row for each token, so that training on it can skip the forward pass.
/// It holds the records of the first `layers()` layers and the inputs of the others. It is valid only until
/// the weights change.
class Tape {
 public:
  /// Makes room for `rows` in as many layers as `max_bytes` allow, which may be none. Its contents are lost.
  /// Returns whether it kept its buffers, to which a CUDA graph may write.
  bool reserve(const Model& model, int64_t rows, int64_t max_bytes);

  /// Frees its memory, and leaves it with no layers.
  void release() { *this = {}; }

  int64_t layers() const { return layers_; }
  int64_t capacity() const { return capacity_; }

  /// Stores the records of all layers at `rows` [tokens] int64.
  void store(std::span<const std::unique_ptr<Record>> records, const Tensor& rows);

  /// Fills in the record of a layer, counted from 0, from the given rows.
  void restore(int64_t layer, const Tensor& rows, Record& record) const;

 private:
  /// An index into `Record::activations`, a width and a dtype.
  using Key = std::tuple<size_t, int64_t, at::ScalarType>;

  /// One activation of all the layers in which it has the same key, so that a single kernel stores it.
  struct Field {
    std::vector<int64_t> layers;
    Tensor values;  ///< [layers, capacity, width]
  };

  int64_t layers_ = 0;
  int64_t capacity_ = 0;
  std::map<Key, Field> fields_;
};

}  // namespace burnish
