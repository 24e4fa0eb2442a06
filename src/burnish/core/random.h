#pragma once

// Counter-based random numbers. A number is a pure function of its key and counter, so it does not depend on
// how work is split among batches, threads or devices. CUDA kernels include this file, so it must not use
// ATen.

#include <cstdint>

#ifdef __CUDACC__
#define BURNISH_ANYWHERE __host__ __device__ inline
#else
#define BURNISH_ANYWHERE inline
#endif

namespace burnish {

/// Names one stream of random numbers.
using RandomKey = uint64_t;

/// The key of the `index`th stream under `key` (SplitMix64's finaliser).
BURNISH_ANYWHERE RandomKey derive_key(RandomKey key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

/// MurmurHash3's finaliser, on a uint32_t or a vector of them.
template <typename Bits>
BURNISH_ANYWHERE Bits scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

/// The `counter`th 32 bits of a stream. It uses only 32-bit arithmetic, so `Bits` may be a vector.
template <typename Bits>
BURNISH_ANYWHERE Bits random_bits(RandomKey key, Bits counter) {
  return scramble(scramble(counter ^ static_cast<uint32_t>(key)) + static_cast<uint32_t>(key >> 32));
}

/// What a run draws random numbers for. Each purpose has its own streams under the run's seed.
enum class Purpose : uint64_t { sampling, evaluation, dropout, shuffling, initialisation, rounding };

inline RandomKey purpose_key(uint64_t seed, Purpose purpose) {
  return derive_key(derive_key(0, seed), static_cast<uint64_t>(purpose));
}

}  // namespace burnish
