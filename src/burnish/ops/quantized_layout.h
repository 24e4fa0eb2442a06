#pragma once

// How a quantised matrix lies in memory. The CPU and CUDA kernels include this file, so it must not use ATen.

#include "burnish/core/random.h"

namespace burnish::ops {

/// NF4 and FP4 are bitsandbytes' formats, and FP8 is E4M3 with a scale for each tile.
enum class QuantType { none, nf4, fp4, fp8 };

struct QuantFormat {
  QuantType type = QuantType::none;
  bool is_nested = false;  ///< Whether the 4-bit scales are quantised too, which is double quantisation.
};

inline constexpr int four_bit_block = 64;  ///< The weights that share a scale. They may span rows.
inline constexpr int nested_block = 256;   ///< The scales that share a nested scale.
inline constexpr int fp8_tile = 128;

/// The kernels decode this many adjacent weights at once, so a row's length must be a multiple of it.
inline constexpr int decoded_run = 16;

/// A matrix consists of equal parts, each of which was quantised by itself. This describes one part. Its
/// first floats are the 16 values of a 4-bit code, the offset of nested scales, and the 256 values of a
/// nested code.
struct QuantizedLayout {
  static constexpr int nested_offset_index = 16;
  static constexpr int nested_map_index = 32;
  static constexpr int nested_scales_index = nested_map_index + 256;

  QuantFormat format;
  int rows = 0;
  int columns = 0;
  int64_t scales_start = 0;  ///< These three are in bytes.
  int64_t codes_start = 0;
  int64_t bytes = 0;
};

/// Adjacent weights that share a scale.
struct CodeRun {
  const float* table;  ///< Null for FP8.
  const uint8_t* codes;
  float scale;
};

/// Keeps a compiler from fusing the product with an addition, so that files decode to the same bits
/// everywhere.
BURNISH_ANYWHERE float rounded_product(float left, float right) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(left, right);
#else
  const volatile float product = left * right;
  return product;
#endif
}

/// A float32 with the sign, exponent and mantissa bits of E4M3 codes. Times `fp8_exponent_gap` it is their
/// value.
template <typename Bits>
BURNISH_ANYWHERE Bits fp8_bits(Bits code) {
  return (code & 0x80U) << 24 | (code & 0x7fU) << 20;
}

inline constexpr float fp8_exponent_gap = 0x1p120F;

struct QuantizedRow {
  QuantizedLayout layout;
  const uint8_t* part;
  int row;  ///< Within the part.

  /// `column` is even.
  BURNISH_ANYWHERE CodeRun at(int column) const {
    const auto* floats = reinterpret_cast<const float*>(part);
    const uint8_t* scales = part + layout.scales_start;
    const auto index = static_cast<uint64_t>(int64_t{row} * layout.columns + column);
    if (layout.format.type == QuantType::fp8) {
      const int tile = row / fp8_tile * ((layout.columns + fp8_tile - 1) / fp8_tile) + column / fp8_tile;
      return {nullptr, part + layout.codes_start + index, reinterpret_cast<const float*>(scales)[tile]};
    }
    const uint64_t block = index / four_bit_block;
    const uint8_t* codes = part + layout.codes_start + index / 2;
    if (!layout.format.is_nested) return {floats, codes, reinterpret_cast<const float*>(scales)[block]};
    const float centred =
        rounded_product(floats[QuantizedLayout::nested_map_index + scales[block]],
                        floats[QuantizedLayout::nested_scales_index + block / nested_block]);
    return {floats, codes, centred + floats[QuantizedLayout::nested_offset_index]};
  }
};

struct QuantizedRows {
  QuantizedLayout layout;
  const uint8_t* bytes = nullptr;

  BURNISH_ANYWHERE QuantizedRow operator[](int row) const {
    return {layout, bytes + row / layout.rows * layout.bytes, row % layout.rows};
  }
};

}  // namespace burnish::ops
