#pragma once

#include <array>
#include <functional>
#include <span>

#include "burnish/sparse/row.h"
#include "burnish/sparse/store/mapped_buffer.h"

namespace burnish::sparse {

/// An open-addressing hash table of one slot's rows in RAM. Rows are packed in two arrays: short rows, which
/// are not admitted and have no vector, and full rows. A pointer to a row is valid until the table next
/// changes.
class HashTable {
 public:
  /// A row's last known location, which saves a search of the index. Any value is safe to pass to
  /// `row_at_hint`, and 0 means none.
  using Hint = uint32_t;

  explicit HashTable(const Layout& layout) : words_{layout.vector_at, layout.size} {}

  int64_t size() const { return counts_[0] + counts_[1]; }
  int64_t bytes() const {
    return static_cast<int64_t>(index_.size() + arrays_[0].size() + arrays_[1].size());
  }

  /// Returns null if the key is absent.
  float* find(uint64_t key) const {
    const Entry* entry = locate(key);
    return entry == nullptr || entry->location == 0 ? nullptr : row_at(entry->location);
  }

  /// Adds the row, or replaces the one with its key.
  void put(const float* row);

  /// Returns the key's probable location without reading any row. The result is 0 only if the key is absent.
  Hint probe(uint64_t key) const {
    if (capacity_ == 0) return 0;
    const uint64_t bits = hash(key);
    uint64_t at = first_bucket(bits);
    while (entries()[at].location != 0 && entries()[at].tag != static_cast<uint32_t>(bits))
      at = next_bucket(at);
    return entries()[at].location;
  }

  /// Returns the key's row if the hint is correct, and null otherwise.
  float* row_at_hint(Hint hint, uint64_t key) const {
    return is_row(hint) && header_of(row_at(hint)).key() == key ? row_at(hint) : nullptr;
  }

  [[gnu::always_inline]] void prefetch_index(uint64_t key) const {
    __builtin_prefetch(entries() + first_bucket(hash(key)));
  }

  [[gnu::always_inline]] void prefetch_row(Hint hint) const {
    if (!is_row(hint)) return;
    __builtin_prefetch(row_at(hint));
    __builtin_prefetch(row_at(hint) + words_[hint & 1] / 2);
    __builtin_prefetch(row_at(hint) + words_[hint & 1] - 1);
  }

  /// Returns the `number`th row, in arbitrary order.
  float* row(int64_t number) const {
    return number < counts_[0] ? row_in(0, number) : row_in(1, number - counts_[0]);
  }

  /// Removes the rows for which `keeps` is false, and releases their memory.
  void filter(const std::function<bool(float* row)>& keeps);

 private:
  struct Entry {
    uint32_t tag;       ///< The low half of the key's hash.
    uint32_t location;  ///< 2 * (index in its array + 1), plus 1 for a full row. 0 marks an empty entry.
  };

  /// This hash is independent of those for sharding and eviction. Otherwise the keys that they select would
  /// cluster in the index.
  static uint64_t hash(uint64_t key) { return derive_key(0x5e1f5e1f5e1f5e1f, key); }
  uint64_t first_bucket(uint64_t hash) const { return (hash >> 32) * capacity_ >> 32; }
  uint64_t next_bucket(uint64_t at) const { return at + 1 == capacity_ ? 0 : at + 1; }
  Entry* entries() const { return static_cast<Entry*>(index_.data()); }

  float* row_in(size_t kind, int64_t number) const {
    return static_cast<float*>(arrays_[kind].data()) + number * words_[kind];
  }
  float* row_at(uint32_t location) const { return row_in(location & 1, (location >> 1) - 1); }

  /// Returns the key's entry, or the empty entry where it would be inserted.
  Entry* locate(uint64_t key) const {
    if (capacity_ == 0) return nullptr;
    const uint64_t bits = hash(key);
    for (uint64_t at = first_bucket(bits);; at = next_bucket(at)) {
      Entry& entry = entries()[at];
      if (entry.location == 0) return &entry;
      if (entry.tag == static_cast<uint32_t>(bits) && header_of(row_at(entry.location)).key() == key)
        return &entry;
    }
  }

  bool is_row(Hint hint) const { return hint > 1 && (hint >> 1) <= counts_[hint & 1]; }

  void set_count(size_t kind, int64_t count);
  void remove_from_array(uint32_t location);
  void rehash(int64_t capacity);

  std::array<int, 2> words_;
  std::array<int64_t, 2> counts_{};
  std::array<MappedBuffer, 2> arrays_;
  MappedBuffer index_;
  uint64_t capacity_ = 0;
};

}  // namespace burnish::sparse
