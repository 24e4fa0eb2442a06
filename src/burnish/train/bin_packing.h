#pragma once

#include <cstdint>
#include <vector>

namespace burnish {

/// Best-fit-decreasing packing of items no longer than `capacity`: the indices in each bin.
std::vector<std::vector<int64_t>> best_fit_bins(const std::vector<int64_t>& lengths, int64_t capacity);

}  // namespace burnish
