#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace burnish::sparse {

/// An open-addressing hash table that gives each unique key an index, counting from 0 in order of first
/// occurrence.
class KeyIndexer {
 public:
  /// Makes room for `capacity` keys. The unique keys are written to `found`.
  KeyIndexer(int64_t capacity, int64_t* found)
      : shift_(std::countl_zero(static_cast<uint64_t>(capacity + capacity / 2 + 1))),
        entries_(size_t{1} << (64 - shift_)),
        found_(found) {}

  int32_t size() const { return size_; }

  void add(const int64_t* keys, int64_t count, int32_t* indices) {
    const uint64_t mask = entries_.size() - 1;
    int32_t* const entries = entries_.data();
    int64_t* const found = found_;
    const int shift = shift_;
    int32_t size = size_;
    for (int64_t i = 0; i < count; ++i) {
      if (i + prefetch_distance < count)
        __builtin_prefetch(entries + (hash(keys[i + prefetch_distance]) >> shift));
      const int64_t key = keys[i];
      // An empty entry is made to compare equal to this key, which avoids a branch on whether the key is new.
      found[size] = key;
      for (uint64_t at = hash(key) >> shift;; at = (at + 1) & mask) {
        const int32_t is_free = entries[at] == 0 ? 1 : 0;
        const int32_t number = entries[at] - 1 + (-is_free & (size + 1));
        if (found[number] != key) continue;
        entries[at] = number + 1;
        indices[i] = number;
        size += is_free;
        break;
      }
    }
    size_ = size;
  }

  /// Looks up `keys`. For each one that is present, it writes the key's position in `keys` to `positions` and
  /// its index to `indices`. Returns how many were present.
  int64_t find(const int64_t* keys, int64_t count, int32_t* positions, int32_t* indices) const {
    if (size_ == 0) return 0;
    const uint64_t mask = entries_.size() - 1;
    const int32_t* const entries = entries_.data();
    const int shift = shift_;
    int64_t listed = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (i + prefetch_distance < count)
        __builtin_prefetch(entries + (hash(keys[i + prefetch_distance]) >> shift));
      for (uint64_t at = hash(keys[i]) >> shift;; at = (at + 1) & mask) {
        const int32_t is_taken = entries[at] != 0 ? 1 : 0;
        const int32_t number = entries[at] - is_taken;
        if (((found_[number] ^ keys[i]) & -int64_t{is_taken}) != 0) continue;
        positions[listed] = static_cast<int32_t>(i);
        indices[listed] = number;
        listed += is_taken;
        break;
      }
    }
    return listed;
  }

 private:
  static constexpr int64_t prefetch_distance = 16;

  /// The high bits of the hash depend on every bit of the key.
  static uint64_t hash(int64_t key) {
    const uint64_t bits = static_cast<uint64_t>(key) * 0xbf58476d1ce4e5b9ULL;
    return (bits ^ bits >> 32) * 0x94d049bb133111ebULL;
  }

  int shift_;
  std::vector<int32_t> entries_;  ///< A key's index plus 1, or 0 if the entry is empty.
  int64_t* found_;
  int32_t size_ = 0;
};

}  // namespace burnish::sparse
