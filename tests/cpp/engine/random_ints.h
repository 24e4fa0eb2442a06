#pragma once

#include <algorithm>

#include "burnish/core/random.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// Seeded inputs for property tests, the same on every platform.
class RandomInts {
 public:
  explicit RandomInts(RandomKey seed) : key_(derive_key(0, seed)) {}

  /// From `least` to `most`, both included.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(derive_key(key_, count_++) % (most - least + 1));
  }

  std::vector<int64_t> several(int64_t count, int64_t least, int64_t most) {
    std::vector<int64_t> values(count);
    std::generate(values.begin(), values.end(), [&] { return between(least, most); });
    return values;
  }

  Tokens tokens(int64_t count, int64_t vocabulary) {
    const std::vector<int64_t> values = several(count, 0, vocabulary - 1);
    return {values.begin(), values.end()};
  }

 private:
  RandomKey key_;
  uint64_t count_ = 0;
};

}  // namespace burnish
