#include "burnish/sparse/store/shelf.h"

#include <algorithm>
#include <cstring>

#include "burnish/core/error.h"

namespace burnish::sparse {
namespace {

constexpr int64_t most_shelved_rows = (int64_t{1} << 31) - 2;

uint32_t place_of(size_t kind, int64_t number) {
  return static_cast<uint32_t>(2 * (number + 1) + kind);
}

}  // namespace

void Shelf::put(const float* row) {
  const uint64_t key = header_of(row).key();
  const size_t kind = header_of(row).is(RowHeader::admitted) ? 1 : 0;
  if (10 * (size() + 1) > 7 * static_cast<int64_t>(capacity_)) {
    if (size() >= most_shelved_rows / 2) {
      fail("A slot has {} rows in one rank's RAM, which is the most. Lower host_memory.", size());
    }
    reindex(5 * size() / 2 + 4);
  }
  Entry& entry = *locate(key);
  if (entry.place == 0 || (entry.place & 1) != kind) {
    set_count(kind, counts_[kind] + 1);
    if (entry.place != 0) remove_from_array(entry.place);
    entry = {static_cast<uint32_t>(hash(key)), place_of(kind, counts_[kind] - 1)};
  }
  std::memcpy(row_at(entry.place), row, words_[kind] * sizeof(float));
}

void Shelf::set_count(size_t kind, int64_t count) {
  // A few rows of slack spare a call to the system for each row that leaves.
  const size_t bytes = count * words_[kind] * sizeof(float);
  if (bytes > arrays_[kind].size() || bytes < arrays_[kind].size() / 16 * 15) arrays_[kind].resize(bytes);
  counts_[kind] = count;
}

/// The array's last row takes its place.
void Shelf::remove_from_array(uint32_t place) {
  const size_t kind = place & 1;
  const float* last = row_in(kind, counts_[kind] - 1);
  if (last != row_at(place)) {
    locate(header_of(last).key())->place = place;
    std::memcpy(row_at(place), last, words_[kind] * sizeof(float));
  }
  set_count(kind, counts_[kind] - 1);
}

void Shelf::filter(const std::function<bool(float*)>& keeps) {
  const int64_t before = size();
  for (const size_t kind : {0, 1}) {
    int64_t kept = 0;
    for (int64_t number = 0; number < counts_[kind]; ++number) {
      float* row = row_in(kind, number);
      if (keeps(row)) std::memmove(row_in(kind, kept++), row, words_[kind] * sizeof(float));
    }
    counts_[kind] = kept;
    arrays_[kind].resize(kept * words_[kind] * sizeof(float));
  }
  if (size() < before) reindex(2 * size());
}

void Shelf::reindex(int64_t capacity) {
  index_.resize(capacity * sizeof(Entry));
  capacity_ = capacity;
  std::fill_n(entries(), capacity, Entry{});
  constexpr int64_t lead = 16;
  for (const size_t kind : {0, 1}) {
    const auto hash_of = [&](int64_t number) { return hash(header_of(row_in(kind, number)).key()); };
    for (int64_t number = 0; number < counts_[kind]; ++number) {
      if (number + lead < counts_[kind]) __builtin_prefetch(entries() + home(hash_of(number + lead)));
      const uint64_t bits = hash_of(number);
      uint64_t at = home(bits);
      while (entries()[at].place != 0) at = after(at);
      entries()[at] = {static_cast<uint32_t>(bits), place_of(kind, number)};
    }
  }
}

}  // namespace burnish::sparse
