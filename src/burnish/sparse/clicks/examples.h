#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace burnish::sparse {

/// A block of consecutive examples of a dataset, in row-major order. With several ranks, each holds a shard
/// of the block: every `ranks`th example, starting from the example `first`.
struct Examples {
  int64_t slots = 0;
  int64_t numerics = 0;
  int64_t day = 0;                    ///< The date of the YYYYMMDD folder that they came from, or 0.
  std::vector<float> labels;          ///< [examples]
  std::vector<float> dense_features;  ///< [examples, numerics]
  std::vector<uint64_t> keys;
  std::vector<uint32_t> offsets{0};  ///< [examples * slots + 1]: where each bag of keys starts.
  int64_t first = 0;
  int64_t on_other_ranks = 0;  ///< How many of the block's examples are in other shards.

  int64_t size() const { return std::ssize(labels); }
  int64_t all_examples() const { return size() + on_other_ranks; }
  void end_bag();
};

/// One slot's keys for all the examples of a block.
struct KeyColumn {
  std::span<const int64_t> keys;
  std::span<const int64_t> offsets;  ///< [examples + 1]. Empty if each example has one key.
};

Examples examples_from_columns(std::span<const float> labels, std::span<const float> dense_features,
                               const std::vector<KeyColumn>& columns);

/// Serialised examples. The bytes do not depend on how the dataset is split into blocks. Each example is its
/// label, its dense features, the size of each bag, and then its keys.
struct SerializedExamples {
  std::string bytes;
  std::vector<int64_t> offsets;  ///< [examples + 1]: where each example starts.
};

/// Serialises every `stride`th example, starting from the example `first`.
SerializedExamples serialize(const Examples& examples, int64_t first = 0, int64_t stride = 1);
Examples deserialize(std::string_view bytes, int64_t slots, int64_t numerics);

/// Returns the CRC-32 of two concatenated byte strings from their own CRC-32s, like zlib's function.
uint32_t crc32_combine(uint32_t first, uint32_t second, uint64_t second_size);

/// Returns the key of a categorical value. A signed or unsigned integer that fits in 64 bits and has no
/// leading zero is its own key. Any other text is hashed. Saved tables depend on this mapping, so it must
/// never change.
uint64_t category_key(std::string_view text);

}  // namespace burnish::sparse
