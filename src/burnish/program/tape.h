#pragma once

#include <array>
#include <span>

#include "burnish/model/model.h"

namespace burnish {

/// The activations of a rollout, a row a token, so that training on it need not run the forward pass again.
/// It holds the records of the first `layers()` layers and the inputs of the others, and is right only
/// until the weights change.
class Tape {
 public:
  /// Makes room for `rows` in as many layers as `most_bytes` allow, which may be none. What it held is lost.
  void reserve(const Model& model, int64_t rows, int64_t most_bytes);

  /// Frees its memory, and leaves it with no layers.
  void release() { *this = {}; }

  int64_t layers() const { return layers_; }

  /// `records` are those of all layers, and `rows` [tokens] int64 say where they go.
  void store(std::span<const Record> records, const Tensor& rows);

  /// The record of a layer, counted from 0, for the given rows.
  Record restore(int64_t layer, const Tensor& rows) const;

 private:
  int64_t layers_ = 0;
  int64_t capacity_ = 0;
  std::array<Tensor, activation_fields.size()> fields_;  ///< Each [layers, capacity, width].
};

}  // namespace burnish
