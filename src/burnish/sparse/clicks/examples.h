#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace burnish::sparse {

/// A block of a dataset, example by example.
struct Examples {
  int64_t slots = 0;
  int64_t numerics = 0;
  int64_t day = 0;             ///< Of the folder that they came from, or 0.
  std::vector<float> labels;   ///< [examples]
  std::vector<float> numbers;  ///< [examples, numerics]
  std::vector<uint64_t> keys;
  std::vector<uint32_t> offsets{0};  ///< [examples * slots + 1]: where each bag of keys starts.

  int64_t size() const { return std::ssize(labels); }
  void end_bag();
};

/// One slot's keys for all the examples of a block.
struct KeyColumn {
  std::span<const int64_t> keys;
  std::span<const int64_t> offsets;  ///< [examples + 1]. Empty if each has one key.
};

Examples examples_from_columns(std::span<const float> labels, std::span<const float> numbers,
                               const std::vector<KeyColumn>& columns);

/// Examples as bytes, which are the same however the dataset is cut into blocks. Each is its label, its
/// numbers, the size of each bag, and then its keys.
struct SerializedExamples {
  std::string bytes;
  std::vector<int64_t> offsets;  ///< [examples + 1]: where each example starts.
};

SerializedExamples serialize(const Examples& examples);
Examples deserialize(std::string_view bytes, int64_t slots, int64_t numerics);

/// A whole number that fits 64 bits, signed or not and with no leading zero, is its own key. Any other text
/// is hashed. Saved tables depend on this, so it never changes.
uint64_t category_key(std::string_view text);

}  // namespace burnish::sparse
