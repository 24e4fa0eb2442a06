#pragma once

// SIMD vector types of the instruction set's width, and the arithmetic that the kernels share. Everything in
// this folder is in a namespace named after the instruction set, so that the builds for different sets share
// no symbol.

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "burnish/ops/cpu/kernels.h"

#ifndef BURNISH_LEVEL
#define BURNISH_LEVEL portable
#define BURNISH_TABLE portable_kernels
#define BURNISH_LANES 4
#endif

namespace burnish::ops::cpu::BURNISH_LEVEL {

inline constexpr int64_t lanes = BURNISH_LANES;
inline constexpr float infinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * lanes)));
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using Integers = int32_t __attribute__((vector_size(4 * lanes)));
using Halves = uint16_t __attribute__((vector_size(2 * lanes)));

/// The lane count of a full vector, as a compile-time constant, so that only a row's last vector needs code
/// for partial loads.
using FullVector = std::integral_constant<int64_t, lanes>;

template <typename To, typename From>
To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename T>
T larger(T left, T right) {
  return left > right ? left : right;
}

template <typename T>
T smaller(T left, T right) {
  return left < right ? left : right;
}

inline Floats splat(float value) {
  return value - Floats{};
}

/// Returns the vector whose lane i is `lane_value(i)`. The compiler turns lane permutations into shuffles.
template <typename Vector, typename Function>
Vector from_lanes(Function lane_value) {
  return [&]<size_t... lane>(std::index_sequence<lane...>) {
    return Vector{lane_value(lane)...};
  }
  (std::make_index_sequence<sizeof(Vector) / 4>());
}

inline Words lane_indices(int64_t first) {
  return from_lanes<Words>([](uint32_t lane) { return lane; }) + static_cast<uint32_t>(first);
}

/// Returns `values` in the first `count` lanes, and `fill` in the others.
inline Floats first_lanes(Floats values, int64_t count, float fill = 0) {
  return count == lanes ? values : (lane_indices(0) < static_cast<uint32_t>(count) ? values : splat(fill));
}

/// Calls `visit(index, count)` for each vector of a row.
template <typename Visit>
void for_each_vector(int64_t length, Visit visit) {
  int64_t index = 0;
  for (; index + lanes <= length; index += lanes) visit(index, FullVector{});
  if (index < length) visit(index, length - index);
}

template <typename Container, typename Element>
inline constexpr int64_t elements_in = sizeof(Container) /
                                       sizeof(Element);  // NOLINT(bugprone-sizeof-expression)

/// Reads `count` elements, and leaves zeros in the other lanes.
template <typename Vector, typename Element>
Vector read(const Element* source, int64_t count = elements_in<Vector, Element>) {
  Vector values{};
  std::memcpy(&values, source, count * sizeof(Element));
  return values;
}

inline Floats load(const float* source, int64_t count = lanes) {
  return read<Floats>(source, count);
}

inline void store(float* target, Floats values, int64_t count = lanes) {
  std::memcpy(target, &values, count * sizeof(float));
}

inline Array operator+(Array array, int64_t offset) {
  return {static_cast<char*>(array.data) + offset * (array.is_bfloat16 ? 2 : 4), array.is_bfloat16};
}

inline Floats load(Array source, int64_t count = lanes) {
  if (!source.is_bfloat16) return load(static_cast<const float*>(source.data), count);
  const auto halves = read<Halves>(static_cast<const uint16_t*>(source.data), count);
  return as<Floats>(__builtin_convertvector(halves, Words) << 16);
}

inline void store(Array target, Floats values, int64_t count = lanes) {
  if (!target.is_bfloat16) return store(static_cast<float*>(target.data), values, count);
  const auto bits = as<Words>(values);
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const auto is_nan = as<Integers>(bits & 0x7fffffff) > 0x7f800000;
  const Halves halves = __builtin_convertvector(is_nan ? Words{} + 0x7fc0 : nearest_even, Halves);
  std::memcpy(target.data, &halves, count * sizeof(uint16_t));
}

/// Reduces a vector's lanes to one value with `combine`.
template <int64_t distance = lanes / 2, typename Combine>
float reduce_lanes(Floats values, Combine combine) {
  values = combine(values, from_lanes<Floats>([&](size_t lane) { return values[lane ^ distance]; }));
  if constexpr (distance > 1) return reduce_lanes<distance / 2>(values, combine);
  return values[0];
}

inline float sum_of_lanes(Floats values) {
  return reduce_lanes(values, [](Floats left, Floats right) { return left + right; });
}

/// The sum of `term(index, count)` over the vectors of a row.
template <typename Term>
float sum_over(int64_t length, Term term) {
  Floats total{};
  for_each_vector(length,
                  [&](int64_t index, auto count) { total += first_lanes(term(index, count), count); });
  return sum_of_lanes(total);
}

/// Returns the maximum, ignoring NaN.
inline float largest(const float* values, int64_t length) {
  Floats top = splat(-infinity);
  for_each_vector(length, [&](int64_t index, auto count) {
    top = larger(first_lanes(load(values + index, count), count, -infinity), top);
  });
  return reduce_lanes(top, [](Floats left, Floats right) { return larger(left, right); });
}

inline Floats square_root(Floats values) {
  return from_lanes<Floats>([&](size_t lane) { return __builtin_sqrtf(values[lane]); });
}

/// Computes e^x with a relative error of about 2e-7. It returns 0 below -87, saturates at 88, and propagates
/// NaN.
inline Floats exp(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  constexpr float rounder = 0x1.8p23F;
  const Floats bounded = smaller(splat(88), x);
  const Floats shifted = bounded * 1.44269504F + rounder;
  const Floats whole = shifted - rounder;
  const Floats rest = bounded - whole * 0.693359375F + whole * 2.12194440e-4F;  // ln 2 in two parts.
  Floats series = rest * 1.3814613e-3F + 8.36870984e-3F;
  series = series * rest + 4.16683874e-2F;
  series = series * rest + 0.166665207F;
  series = series * rest + 0.499999935F;
  series = (series * rest + 1) * rest + 1;
  return x < -87 ? Floats{} : series * as<Floats>((as<Words>(shifted) + 127) << 23);
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
