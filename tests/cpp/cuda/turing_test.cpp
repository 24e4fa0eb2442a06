// What Turing runs in place of Ampere's instructions must give their results.

#include <gtest/gtest.h>

#include "cuda/host/builtins.h"
// The built-ins must come first.
#include "burnish/core/random.h"
#include "burnish/ops/cuda/kernels/intrinsics.cuh"

namespace burnish::ops::cuda {
namespace {

TEST(Turing, RoundsToBfloat16AsAmpereDoes) {
  for (uint32_t index = 0; index < 100'000; ++index) {
    // Half of these are ties.
    const uint32_t bits = random_bits(1, index);
    const float value = __uint_as_float(index % 2 == 0 ? bits : (bits & 0xffff0000U) | 0x8000U);
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(__uint_as_float(round_pair_on_turing(0, value))));
    } else {
      ASSERT_EQ(round_pair_on_turing(value, -value), round_pair(value, -value));
    }
  }
}

TEST(Turing, MultipliesAndReducesAsAmpereDoes) {
  on_host::run_block(32, [] {
    const auto small = [](uint32_t index) {
      return static_cast<float>(random_bits(threadIdx.x, index) % 17) - 8;
    };
    const auto pair = [&](uint32_t index) { return round_pair(small(2 * index), small(2 * index + 1)); };
    const uint32_t left[4] = {pair(0), pair(1), pair(2), pair(3)};
    const uint32_t right[2] = {pair(4), pair(5)};
    float found[4] = {1, 2, 3, 4};
    float expected[4] = {1, 2, 3, 4};
    multiply_fragments_on_turing(found, left, right);
    multiply_fragments(expected, left, right);
    EXPECT_TRUE(std::ranges::equal(found, expected));
    const int value = static_cast<int>(small(12)) - 20;
    const int largest = warp_max(value);
    EXPECT_EQ(warp_max_on_turing(value), largest);
  });
}

}  // namespace
}  // namespace burnish::ops::cuda
