#pragma once

// Copies a factor of a product into panels of `width` lines, in the order in which the product reads them.

#include "burnish/ops/cpu/kernels/transpose.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// A factor's words, for an Element of uint32_t (float32) or uint16_t (bfloat16).
template <typename Element, int64_t width>
class Packer {
 public:
  Packer(const Factor& factor, Word* out)
      : factor_(factor), words_((factor.inner + per_word - 1) / per_word), out_(out) {}

  void pack() const {
    int64_t lines = 0;
    int64_t words = 0;
    if (factor_.line_stride == 1) {
      lines = factor_.lines / width * width;
      words = factor_.inner / per_word;
      copy_panels(lines, words);
    } else if (factor_.inner_stride == 1 && width % 4 == 0) {
      lines = factor_.lines / 4 * 4;
      words = factor_.inner / per_word / 4 * 4;
      transpose_panels(lines, words);
    }
    // What is left is the edges.
    for (int64_t line = 0; line < (factor_.lines + width - 1) / width * width; ++line) {
      for (int64_t word = line < lines ? words : 0; word < words_; ++word) {
        *target(line, word) = line < factor_.lines ? word_at(line, word) : 0;
      }
    }
  }

 private:
  static constexpr int64_t per_word = elements_in<Word, Element>;

  const Element* source(int64_t line, int64_t word) const {
    return static_cast<const Element*>(factor_.values.data) + line * factor_.line_stride +
           word * per_word * factor_.inner_stride;
  }

  Word* target(int64_t line, int64_t word) const {
    const uint64_t place = line;  // Unsigned division is cheaper.
    return out_ + (place / width * words_ + word) * width + place % width;
  }

  Word word_at(int64_t line, int64_t word) const {
    const Element* first = source(line, word);
    const bool is_pair = per_word == 2 && 2 * word + 1 < factor_.inner;
    return read<Element>(first) | (is_pair ? Word{first[factor_.inner_stride]} << 16 : 0);
  }

  /// Reads a few rows of memory at a time, from end to end, and asks for the next few meanwhile.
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
        to[line] = from[line] | Word{from[line + factor_.inner_stride]} << 16;
    }
  }

  void transpose_panels(int64_t lines, int64_t words) const {
    for (int64_t line = 0; line < lines; line += 4) {
      Word* to = target(line, 0);
      for (int64_t word = 0; word < words; word += 4) {
        __builtin_prefetch(source(line + 4 + word / 4 % 4, word), 0, 2);
        transpose_quads(source(line, word), factor_.line_stride * sizeof(Element), to + word * width,
                        width * sizeof(Word));
      }
    }
  }

  Factor factor_;
  int64_t words_;
  Word* out_;
};

template <int64_t width>
[[gnu::flatten]] void pack(const Factor& factor, Word* out) {
  if (factor.values.is_bfloat16) return Packer<uint16_t, width>(factor, out).pack();
  Packer<uint32_t, width>(factor, out).pack();
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
