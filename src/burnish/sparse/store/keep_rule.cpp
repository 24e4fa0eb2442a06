#include "burnish/sparse/store/keep_rule.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace burnish::sparse {
namespace {

constexpr int64_t sample_size = 8192;
/// Of the rows that stay. A new row has had no time to get hot.
constexpr double recent_share = 0.125;

std::vector<RowHeader> sample_of(const std::deque<Shelf>& shelves) {
  int64_t rows = 0;
  for (const Shelf& shelf : shelves) rows += shelf.size();
  const int64_t stride = rows / sample_size + 1;
  std::vector<RowHeader> sample;
  int64_t number = 0;
  for (const Shelf& shelf : shelves) {
    for (; number < shelf.size(); number += stride) sample.push_back(header_of(shelf.row(number)));
    number -= shelf.size();
  }
  return sample;
}

}  // namespace

KeepRule::KeepRule(const std::deque<Shelf>& shelves, double share) : hot_(INFINITY, UINT64_MAX) {
  std::vector<RowHeader> sample = sample_of(shelves);
  const auto staying = static_cast<int64_t>(share * static_cast<double>(sample.size()));
  if (staying == 0) return;
  const auto last_recent = sample.begin() + static_cast<int64_t>(recent_share * static_cast<double>(staying));
  std::nth_element(sample.begin(), last_recent, sample.end(),
                   [](const RowHeader& a, const RowHeader& b) { return recency(a) > recency(b); });
  recent_ = recency(*last_recent);
  std::nth_element(last_recent, sample.begin() + staying, sample.end(),
                   [](const RowHeader& a, const RowHeader& b) { return heat(a) > heat(b); });
  hot_ = heat(sample[staying]);
}

}  // namespace burnish::sparse
