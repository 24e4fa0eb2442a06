#include "burnish/core/ragged.h"

namespace burnish {

Ragged::Ragged(const std::vector<int64_t>& lengths, at::Device device) : rows_(std::ssize(lengths)) {
  for (const int64_t length : lengths) longest_ = std::max(longest_, length);
  std::vector<int64_t> indices;
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t column = 0; column < lengths[row]; ++column) indices.push_back(row * longest_ + column);
  }
  lengths_ = to_tensor(std::vector<float>(lengths.begin(), lengths.end()), device);
  indices_ = to_tensor(indices, device);
}

Tensor Ragged::pad(const Tensor& flat) const {
  return flat.new_zeros({rows_ * longest_}).index_copy(0, indices_, flat).view({rows_, longest_});
}

Tensor Ragged::flatten(const Tensor& padded) const {
  return padded.narrow(1, 0, longest_).reshape({-1}).index_select(0, indices_);
}

}  // namespace burnish
