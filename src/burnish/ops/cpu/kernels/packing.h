#pragma once

// Packs an operand of a matrix product into panels of `width` lines, in the order in which the GEMM kernel
// reads them.

#include "burnish/ops/cpu/kernels/transpose.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// `Element` is uint32_t for float32, or uint16_t for bfloat16.
template <typename Element, int64_t width>
class Packer {
 public:
  Packer(const Operand& operand, Word* out)
      : operand_(operand), words_((operand.inner + per_word - 1) / per_word), out_(out) {}

  void pack() const {
    int64_t lines = 0;
    int64_t words = 0;
    if (operand_.line_stride == 1) {
      lines = operand_.lines / width * width;
      words = operand_.inner / per_word;
      copy_panels(lines, words);
    } else if (operand_.inner_stride == 1 && width % 4 == 0) {
      lines = operand_.lines / 4 * 4;
      words = operand_.inner / per_word / 4 * 4;
      transpose_panels(lines, words);
    }
    // Copy the remaining edges, and pad them with zeros.
    for (int64_t line = 0; line < (operand_.lines + width - 1) / width * width; ++line) {
      for (int64_t word = line < lines ? words : 0; word < words_; ++word) {
        *target(line, word) = line < operand_.lines ? word_at(line, word) : 0;
      }
    }
  }

 private:
  static constexpr int64_t per_word = elements_in<Word, Element>;

  const Element* source(int64_t line, int64_t word) const {
    return static_cast<const Element*>(operand_.values.data) + line * operand_.line_stride +
           word * per_word * operand_.inner_stride;
  }

  Word* target(int64_t line, int64_t word) const {
    const uint64_t place = line;  // Unsigned division is cheaper.
    return out_ + (place / width * words_ + word) * width + place % width;
  }

  Word word_at(int64_t line, int64_t word) const {
    const Element* first = source(line, word);
    const bool is_pair = per_word == 2 && 2 * word + 1 < operand_.inner;
    return read<Element>(first) | (is_pair ? Word{first[operand_.inner_stride]} << 16 : 0);
  }

  /// Reads a few rows of memory at a time from end to end, and prefetches the next few.
  void copy_panels(int64_t lines, int64_t words) const {
    constexpr int64_t band = 8;
    for (int64_t first = 0; first < words; first += band) {
      for (int64_t line = 0; line < lines; line += width) {
        for (int64_t word = first; word < smaller(first + band, words); ++word) {
          __builtin_prefetch(source(line, word + band), 0, 2);
          copy_across(source(line, word), target(line, word));
        }
      }
    }
  }

  void copy_across(const Element* __restrict from, Word* __restrict to) const {
    if constexpr (per_word == 1) {
      std::memcpy(to, from, width * sizeof(Word));
    } else {
      for (int64_t line = 0; line < width; ++line)
        to[line] = from[line] | Word{from[line + operand_.inner_stride]} << 16;
    }
  }

  void transpose_panels(int64_t lines, int64_t words) const {
    for (int64_t line = 0; line < lines; line += 4) {
      Word* to = target(line, 0);
      for (int64_t word = 0; word < words; word += 4) {
        __builtin_prefetch(source(line + 4 + word / 4 % 4, word), 0, 2);
        transpose_quads(source(line, word), operand_.line_stride * sizeof(Element), to + word * width,
                        width * sizeof(Word));
      }
    }
  }

  Operand operand_;
  int64_t words_;
  Word* out_;
};

template <int64_t width>
[[gnu::flatten]] void pack(const Operand& operand, Word* out) {
  if (operand.values.is_bfloat16) return Packer<uint16_t, width>(operand, out).pack();
  Packer<uint32_t, width>(operand, out).pack();
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
