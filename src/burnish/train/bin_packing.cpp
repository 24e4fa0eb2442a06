#include "burnish/train/bin_packing.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace burnish {

std::vector<std::vector<int64_t>> best_fit_bins(const std::vector<int64_t>& lengths, int64_t capacity) {
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t one, int64_t other) { return lengths[one] > lengths[other]; });

  std::vector<std::vector<int64_t>> bins;
  std::multimap<int64_t, size_t> by_room;
  for (const int64_t item : order) {
    auto tightest = by_room.lower_bound(lengths[item]);
    if (tightest == by_room.end()) {
      tightest = by_room.emplace(capacity, bins.size());
      bins.emplace_back();
    }
    const auto [room, bin] = *tightest;
    by_room.erase(tightest);
    bins[bin].push_back(item);
    if (room > lengths[item]) by_room.emplace(room - lengths[item], bin);
  }
  return bins;
}

}  // namespace burnish
