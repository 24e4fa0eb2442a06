#pragma once

// Decodes quantised weights, and the 8-bit moments of AdamW.

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// The 16 values of a 4-bit code, times a block's scale.
class ScaledTable {
 public:
  explicit ScaledTable(const CodeRun& run) {
    for (int64_t index = 0; index < 16 / lanes; ++index)
      values_[index] = load(run.table + index * lanes) * run.scale;
  }

  /// Decodes one vector.
  Floats operator()(const uint8_t* codes) const {
    const auto pairs = read<uint64_t>(codes, lanes / 2);
    const Words words = lane_indices(0) < 8 ? Words{} + static_cast<uint32_t>(pairs)
                                            : Words{} + static_cast<uint32_t>(pairs >> 32);
    // Only the low four bits of a lane count.
    const Words indices = words >> ((lane_indices(0) % 8 ^ 1) * 4);
#if BURNISH_LANES == 16
    return _mm512_permutexvar_ps(as<__m512i>(indices), values_[0]);
#elif BURNISH_LANES == 8
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(values_[0], as<__m256i>(indices)),
                            _mm256_permutevar8x32_ps(values_[1], as<__m256i>(indices)),
                            as<Floats>(indices << 28));
#else
    return from_lanes<Floats>(
        [&](size_t lane) { return values_[indices[lane] % 16 / lanes][indices[lane] % lanes]; });
#endif
  }

 private:
  Floats values_[16 / lanes];
};

[[gnu::flatten]] inline void dequantize(const DequantizeArguments& arguments, Range rows) {
  const DequantizeArguments task = arguments;
  const int end = task.first_column + task.columns;
  for (int64_t index = rows.first; index < rows.last; ++index) {
    const QuantizedRow row = task.matrix[static_cast<int>(task.first_row + index)];
    const Array out = task.out + (index * task.columns - task.first_column);
    // The blocks of FP8 start with each row, and those of 4 bits with each part.
    const bool is_fp8 = row.layout.format.type == QuantType::fp8;
    const auto phase = static_cast<int>(is_fp8 ? 0 : int64_t{row.row} * row.layout.columns % four_bit_block);
    for (int column = task.first_column; column < end;) {
      const CodeRun run = row.at(column);
      const int count = smaller(end - column, four_bit_block - (phase + column) % four_bit_block);
      if (is_fp8) {
        for (int done = 0; done < count; done += lanes) {
          const auto codes = from_lanes<Words>([&](size_t lane) { return uint32_t{run.codes[done + lane]}; });
          store(out + (column + done), as<Floats>(fp8_bits(codes)) * fp8_exponent_gap * run.scale);
        }
      } else {
        const ScaledTable table(run);
        for (int done = 0; done < count; done += lanes)
          store(out + (column + done), table(run.codes + done / 2));
      }
      column += count;
    }
  }
}

/// Decodes the `count` values of the block that starts at `first`.
inline void decode_block(const Moment& moment, int64_t first, int64_t count, float* __restrict values) {
  const float scale = moment.scales[first / moment_block];
  for (int64_t index = 0; index < count; ++index)
    values[index] = moment.code->map[moment.codes[first + index]] * scale;
}

inline void encode_block(const Moment& moment, int64_t first, int64_t count, const float* values) {
  Floats top{};
  for_each_vector(count, [&](int64_t index, auto lane_count) {
    top = larger(top, as<Floats>(as<Words>(load(values + index, lane_count)) & 0x7fffffff));
  });
  const float scale = reduce_lanes(top, [](Floats left, Floats right) { return larger(left, right); });
  moment.scales[first / moment_block] = scale;
  const float inverse = 1 / larger(scale, 1e-38F);
  const DynamicCode& code = *moment.code;
  uint8_t* __restrict codes = moment.codes + first;
  for (int64_t index = 0; index < count; ++index) {
    const float share = values[index] * inverse;
    const uint8_t lowest = code.lowest[as<uint32_t>(share) >> 16];
    codes[index] = lowest + (share > code.bounds[lowest] ? 1 : 0);
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
