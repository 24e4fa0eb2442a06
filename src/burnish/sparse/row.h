#pragma once

// A row is the same run of 32-bit words on a device, in RAM, on disk and in a checkpoint:
//
//   header | the first-order weight's optimizer state | first-order weight | vector | the vector's state
//
// No ATen here: CUDA kernels include this file.

#include <cstdint>

#include "burnish/core/random.h"

namespace burnish::sparse {

struct [[gnu::may_alias]] RowHeader {
  enum Flag : uint8_t {
    admitted = 1,  ///< It has its vector. Until then that reads as zeros, and is not kept.
    changed = 2,   ///< Updated since the store last had it.
    stored = 4,    ///< The store has counted it.
    exported = 8,  ///< Whoever has followed the exports holds it.
    deleted = 16,  ///< In a file: only a header, which says that the row is gone.
  };

  uint32_t key_low;
  uint32_t key_high;
  float show;
  float click;
  float delta_score;   ///< The score gained since it was last exported.
  uint32_t last_step;  ///< Modulo 2^32. It only orders rows for spilling.
  uint16_t slot;
  uint8_t unseen_days;
  uint8_t flags;

  BURNISH_ANYWHERE uint64_t key() const { return static_cast<uint64_t>(key_high) << 32 | key_low; }
  BURNISH_ANYWHERE bool is(Flag flag) const { return (flags & flag) != 0; }
};

inline constexpr int header_words = sizeof(RowHeader) / sizeof(float);
inline constexpr int64_t most_slots = 1 << 16;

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

/// The floats that an optimizer keeps for `weights` weights. All start at 0.
constexpr int state_words(Optimizer optimizer, int weights) {
  if (weights == 0 || optimizer == Optimizer::sgd) return 0;
  if (optimizer == Optimizer::std_adagrad) return weights;
  if (optimizer == Optimizer::adam) return 2 * weights + 2;
  return optimizer == Optimizer::shared_adam ? 4 : 1;
}

/// Where the parts of a slot's rows start, in words.
struct Layout {
  int values_at = 0;  ///< Of what a model reads: the first-order weight, if there is one, and the vector.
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

  /// The words that are kept off the device. The rest are zeros.
  int kept(const RowHeader& header) const { return header.is(RowHeader::admitted) ? size : vector_at; }
  int values_kept(const RowHeader& header) const {
    return (header.is(RowHeader::admitted) ? state_at : vector_at) - values_at;
  }
  int64_t bytes() const { return size * int64_t{sizeof(float)}; }
};

}  // namespace burnish::sparse
