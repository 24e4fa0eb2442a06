#pragma once

#include <array>
#include <functional>
#include <span>

#include "burnish/sparse/row.h"
#include "burnish/sparse/store/pages.h"

namespace burnish::sparse {

/// One slot's rows in RAM. They lie packed in two arrays, short until admitted and then long, under an
/// open-addressed index. A pointer to a row holds until the next change.
class Shelf {
 public:
  /// Where a row may be, which spares a search of the index. Any value is safe to follow, and 0 is nowhere.
  using Hint = uint32_t;

  explicit Shelf(const Layout& layout) : words_{layout.vector_at, layout.size} {}

  int64_t size() const { return counts_[0] + counts_[1]; }
  int64_t bytes() const {
    return static_cast<int64_t>(index_.size() + arrays_[0].size() + arrays_[1].size());
  }

  /// Null if the key is absent.
  float* find(uint64_t key) const {
    const Entry* entry = locate(key);
    return entry == nullptr || entry->place == 0 ? nullptr : row_at(entry->place);
  }

  /// Adds the row, or replaces the one with its key.
  void put(const float* row);

  /// From the index alone. It is 0 only if the key is absent.
  Hint guess(uint64_t key) const {
    if (capacity_ == 0) return 0;
    const uint64_t bits = hash(key);
    uint64_t at = home(bits);
    while (entries()[at].place != 0 && entries()[at].tag != static_cast<uint32_t>(bits)) at = after(at);
    return entries()[at].place;
  }

  /// The key's row if the hint is right, or else null.
  float* follow(Hint hint, uint64_t key) const {
    return is_row(hint) && header_of(row_at(hint)).key() == key ? row_at(hint) : nullptr;
  }

  [[gnu::always_inline]] void prefetch_index(uint64_t key) const {
    __builtin_prefetch(entries() + home(hash(key)));
  }

  [[gnu::always_inline]] void prefetch_row(Hint hint) const {
    if (!is_row(hint)) return;
    __builtin_prefetch(row_at(hint));
    __builtin_prefetch(row_at(hint) + words_[hint & 1] / 2);
    __builtin_prefetch(row_at(hint) + words_[hint & 1] - 1);
  }

  /// The `number`th row, in an order that means nothing.
  float* row(int64_t number) const {
    return number < counts_[0] ? row_in(0, number) : row_in(1, number - counts_[0]);
  }

  /// Drops the rows that are not kept, and gives their memory back.
  void filter(const std::function<bool(float* row)>& keeps);

 private:
  struct Entry {
    uint32_t tag;    ///< The low half of the key's hash.
    uint32_t place;  ///< Twice the row's number from 1, plus 1 if it is long. 0 is a free entry.
  };

  /// Its stream is not that of a key's owner, nor the keep rule's. The keys that those pick would crowd
  /// together.
  static uint64_t hash(uint64_t key) { return derive_key(0x5e1f5e1f5e1f5e1f, key); }
  uint64_t home(uint64_t hash) const { return (hash >> 32) * capacity_ >> 32; }
  uint64_t after(uint64_t at) const { return at + 1 == capacity_ ? 0 : at + 1; }
  Entry* entries() const { return static_cast<Entry*>(index_.data()); }

  float* row_in(size_t kind, int64_t number) const {
    return static_cast<float*>(arrays_[kind].data()) + number * words_[kind];
  }
  float* row_at(uint32_t place) const { return row_in(place & 1, (place >> 1) - 1); }

  /// The key's entry, or the free one that it would take.
  Entry* locate(uint64_t key) const {
    if (capacity_ == 0) return nullptr;
    const uint64_t bits = hash(key);
    for (uint64_t at = home(bits);; at = after(at)) {
      Entry& entry = entries()[at];
      if (entry.place == 0) return &entry;
      if (entry.tag == static_cast<uint32_t>(bits) && header_of(row_at(entry.place)).key() == key)
        return &entry;
    }
  }

  bool is_row(Hint hint) const { return hint > 1 && (hint >> 1) <= counts_[hint & 1]; }

  void set_count(size_t kind, int64_t count);
  void remove_from_array(uint32_t place);
  void reindex(int64_t capacity);

  std::array<int, 2> words_;
  std::array<int64_t, 2> counts_{};
  std::array<Pages, 2> arrays_;
  Pages index_;
  uint64_t capacity_ = 0;
};

}  // namespace burnish::sparse
