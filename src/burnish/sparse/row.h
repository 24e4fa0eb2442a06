#pragma once

// A row has the same layout of 32-bit words on a device, in RAM, on disk and in a checkpoint:
//
//   header | the first-order weight's optimizer state | first-order weight | vector | the vector's state
//
// This file must not include ATen, because CUDA kernels include it.

#include <cstdint>

#include "burnish/core/random.h"

namespace burnish::sparse {

struct [[gnu::may_alias]] RowHeader {
  enum Flag : uint8_t {
    /// The row has a vector. Before admission the vector reads as zeros and is not stored.
    admitted = 1,
    changed = 2,   ///< The row is dirty: it was updated after the store last saw it.
    stored = 4,    ///< The store's row count includes this row.
    exported = 8,  ///< A reader that has applied all the exports holds this row.
    deleted = 16,  ///< A tombstone, which is only a header and marks the row as deleted.
  };

  uint32_t key_low;
  uint32_t key_high;
  float show;
  float click;
  float delta_score;   ///< The score gained since it was last exported.
  uint32_t last_step;  ///< The step of the last update, modulo 2^32. Only eviction uses it.
  uint16_t slot;
  uint8_t unseen_days;
  uint8_t flags;

  BURNISH_ANYWHERE uint64_t key() const { return static_cast<uint64_t>(key_high) << 32 | key_low; }
  BURNISH_ANYWHERE bool is(Flag flag) const { return (flags & flag) != 0; }
};

inline constexpr int header_words = sizeof(RowHeader) / sizeof(float);
inline constexpr int64_t max_slots = 1 << 16;

BURNISH_ANYWHERE RowHeader& header_of(float* row) {
  return *reinterpret_cast<RowHeader*>(row);
}

BURNISH_ANYWHERE const RowHeader& header_of(const float* row) {
  return *reinterpret_cast<const RowHeader*>(row);
}

inline RowHeader blank_header(int64_t slot, uint64_t key) {
  return {static_cast<uint32_t>(key),
          static_cast<uint32_t>(key >> 32),
          0,
          0,
          0,
          0,
          static_cast<uint16_t>(slot),
          0,
          0};
}

inline RowHeader tombstone_of(const RowHeader& row) {
  RowHeader tombstone = blank_header(row.slot, row.key());
  tombstone.flags = RowHeader::deleted;
  return tombstone;
}

enum class Optimizer { sgd, adagrad, std_adagrad, adam, shared_adam, rowwise_adagrad };

/// The number of floats of optimizer state for `weights` weights. The state starts at 0.
constexpr int state_words(Optimizer optimizer, int weights) {
  if (weights == 0 || optimizer == Optimizer::sgd) return 0;
  if (optimizer == Optimizer::std_adagrad) return weights;
  if (optimizer == Optimizer::adam) return 2 * weights + 2;
  return optimizer == Optimizer::shared_adam ? 4 : 1;
}

/// The offsets of a row's parts, in words. All rows of a slot have the same layout.
struct Layout {
  int values_at = 0;  ///< What a model reads: the optional first-order weight, then the vector.
  int vector_at = 0;
  int state_at = 0;
  int size = 0;

  Layout() = default;
  Layout(Optimizer optimizer, bool has_first_order, int width)
      : values_at(header_words + state_words(optimizer, has_first_order)),
        vector_at(values_at + has_first_order),
        state_at(vector_at + width),
        size(state_at + state_words(optimizer, width)) {}

  BURNISH_ANYWHERE int values() const { return state_at - values_at; }
  BURNISH_ANYWHERE int width() const { return state_at - vector_at; }

  /// The number of words that RAM, the disk and files store. The remaining words are zeros.
  int stored_words(const RowHeader& header) const {
    return header.is(RowHeader::admitted) ? size : vector_at;
  }
  int stored_values(const RowHeader& header) const {
    return (header.is(RowHeader::admitted) ? state_at : vector_at) - values_at;
  }
  int64_t bytes() const { return size * int64_t{sizeof(float)}; }
};

}  // namespace burnish::sparse
