#pragma once

#include <cstdint>

#include "burnish/core/tensor.h"

namespace burnish {

/// The indices from `first` up to, but not including, `end`.
struct Range {
  int64_t first = 0;
  int64_t end = 0;

  int64_t size() const { return end - first; }

  /// These rows of a tensor, as a view. An absent tensor stays absent.
  Tensor of(const Tensor& tensor) const {
    return tensor.defined() ? tensor.narrow(0, first, size()) : tensor;
  }
};

}  // namespace burnish
