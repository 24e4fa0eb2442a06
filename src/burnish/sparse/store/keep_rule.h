#pragma once

#include <deque>
#include <utility>

#include "burnish/sparse/store/shelf.h"

namespace burnish::sparse {

/// Paddle's rule for its cache table: a row stays in RAM if it is hot or recent. The two thresholds are
/// drawn from a sample of the rows, so that about `share` of them stay, and at least one leaves.
class KeepRule {
 public:
  KeepRule(const std::deque<Shelf>& shelves, double share);

  bool keeps(const RowHeader& row) const { return recency(row) > recent_ || heat(row) > hot_; }

 private:
  using Heat = std::pair<float, uint64_t>;

  /// The key's hash orders the rows of one step.
  static uint64_t recency(const RowHeader& row) {
    return static_cast<uint64_t>(row.last_step) << 32 | derive_key(~uint64_t{row.slot}, row.key()) >> 32;
  }
  static Heat heat(const RowHeader& row) { return {row.show, recency(row)}; }

  uint64_t recent_ = UINT64_MAX;
  Heat hot_;
};

}  // namespace burnish::sparse
