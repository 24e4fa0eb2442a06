#include "burnish/sparse/store/hash_table.h"

#include <algorithm>
#include <cstring>

#include "burnish/core/error.h"

namespace burnish::sparse {
namespace {

constexpr int64_t max_rows = (int64_t{1} << 31) - 2;

uint32_t location_of(size_t kind, int64_t number) {
  return static_cast<uint32_t>(2 * (number + 1) + kind);
}

}  // namespace

void HashTable::put(const float* row) {
  const uint64_t key = header_of(row).key();
  const size_t kind = header_of(row).is(RowHeader::admitted) ? 1 : 0;
  if (10 * (size() + 1) > 7 * static_cast<int64_t>(capacity_)) {
    if (size() >= max_rows / 2) {
      fail("A slot has {} rows in one rank's RAM, which is the limit. Lower host_memory.", size());
    }
    rehash(5 * size() / 2 + 4);
  }
  Entry& entry = *locate(key);
  if (entry.location == 0 || (entry.location & 1) != kind) {
    set_count(kind, counts_[kind] + 1);
    if (entry.location != 0) remove_from_array(entry.location);
    entry = {static_cast<uint32_t>(hash(key)), location_of(kind, counts_[kind] - 1)};
  }
  std::memcpy(row_at(entry.location), row, words_[kind] * sizeof(float));
}

void HashTable::set_count(size_t kind, int64_t count) {
  // A little slack avoids a system call for each row that is removed.
  const size_t bytes = count * words_[kind] * sizeof(float);
  if (bytes > arrays_[kind].size() || bytes < arrays_[kind].size() / 16 * 15) arrays_[kind].resize(bytes);
  counts_[kind] = count;
}

/// Removes a row by moving the array's last row into its place.
void HashTable::remove_from_array(uint32_t location) {
  const size_t kind = location & 1;
  const float* last = row_in(kind, counts_[kind] - 1);
  if (last != row_at(location)) {
    locate(header_of(last).key())->location = location;
    std::memcpy(row_at(location), last, words_[kind] * sizeof(float));
  }
  set_count(kind, counts_[kind] - 1);
}

void HashTable::filter(const std::function<bool(float*)>& keeps) {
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
  if (size() < before) rehash(2 * size());
}

void HashTable::rehash(int64_t capacity) {
  index_.resize(capacity * sizeof(Entry));
  capacity_ = capacity;
  std::fill_n(entries(), capacity, Entry{});
  constexpr int64_t prefetch_distance = 16;
  for (const size_t kind : {0, 1}) {
    const auto hash_of = [&](int64_t number) { return hash(header_of(row_in(kind, number)).key()); };
    for (int64_t number = 0; number < counts_[kind]; ++number) {
      if (number + prefetch_distance < counts_[kind])
        __builtin_prefetch(entries() + first_bucket(hash_of(number + prefetch_distance)));
      const uint64_t bits = hash_of(number);
      uint64_t at = first_bucket(bits);
      while (entries()[at].location != 0) at = next_bucket(at);
      entries()[at] = {static_cast<uint32_t>(bits), location_of(kind, number)};
    }
  }
}

}  // namespace burnish::sparse
