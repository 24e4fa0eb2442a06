#pragma once

#include <cstdint>
#include <span>

#include "burnish/core/tensor.h"

namespace burnish {

/// The indices from `first` up to, but not including, `end`.
struct Range {
  int64_t first = 0;
  int64_t end = 0;

  int64_t size() const { return end - first; }

  Range shifted(int64_t offset) const { return {first + offset, end + offset}; }

  template <typename T>
  std::span<T> of(std::span<T> values) const {
    return values.subspan(first, size());
  }

  /// These rows of a tensor, as a view. An absent tensor stays absent.
  Tensor of(const Tensor& tensor) const {
    return tensor.defined() ? tensor.narrow(0, first, size()) : tensor;
  }
};

}  // namespace burnish
