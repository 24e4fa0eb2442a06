#pragma once

#include <vector>

#include "burnish/core/tensor.h"

namespace burnish {

/// Rows of different lengths, laid end to end in a flat vector. Every method can be differentiated, and none
/// adds in an order that could change between runs.
class Ragged {
 public:
  Ragged() = default;
  explicit Ragged(const std::vector<int64_t>& lengths, at::Device device = at::kCPU);

  /// [elements] to [rows, longest], with zeros after each row's end.
  Tensor pad(const Tensor& flat) const;

  /// [rows, longest or more] to [elements].
  Tensor flatten(const Tensor& padded) const;

  /// [elements] to [rows]. The mean of an empty row is 0.
  Tensor sum(const Tensor& flat) const { return pad(flat).sum(1); }
  Tensor mean(const Tensor& flat) const { return sum(flat) / lengths_.clamp_min(1); }

  /// [rows] to [elements]: repeats each row's value for each of its elements.
  Tensor repeat_per_element(const Tensor& values) const {
    return flatten(values.unsqueeze(1).expand({rows_, longest_}));
  }

  /// [rows] float32
  const Tensor& lengths() const { return lengths_; }

  /// [rows, longest] float32: 1 within each row's length.
  Tensor mask() const { return pad(at::ones_like(indices_, at::kFloat)); }

 private:
  int64_t rows_ = 0;
  int64_t longest_ = 1;
  Tensor lengths_;
  Tensor indices_;  ///< [elements]: each one's index in the padded form.
};

}  // namespace burnish
