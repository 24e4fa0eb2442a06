#pragma once

// The causal convolution and the gated delta rule.

#include "burnish/ops/cpu/kernels/elementwise.h"
#include "burnish/ops/cpu/kernels/packing.h"
#include "burnish/ops/cpu/kernels/product.h"
#include "burnish/ops/delta_chunks.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// The backward pass replaces `output`, which holds its gradient, by the gradient before SiLU.
[[gnu::flatten]] inline void causal_conv(const ConvArguments& arguments, Range rows, float* totals) {
  const ConvArguments task = arguments;
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const int64_t* sources = task.sources + row * task.taps;
    for_each_vector(task.channels, [&](int64_t index, auto count) {
      Floats inputs[max_conv_taps] = {};
      Floats sum{};
      for (int64_t tap = 0; tap < max_conv_taps && tap < task.taps; ++tap) {
        if (sources[tap] >= 0) inputs[tap] = load(task.input + (sources[tap] * task.width + index), count);
        sum += inputs[tap] * load(task.weight + tap * task.channels + index, count);
      }
      const Array output = task.output + (row * task.channels + index);
      if (!totals) return store(output, silu(sum).value, count);
      const Floats gradient = load(output, count) * silu(sum).slope;
      store(output, gradient, count);
      for (int64_t tap = 0; tap < max_conv_taps && tap < task.taps; ++tap) {
        float* const total = totals + tap * task.channels + index;
        store(total, load(total, count) + gradient * inputs[tap], count);
      }
    });
  }
}

[[gnu::flatten]] inline void conv_input_gradient(const ConvArguments& arguments, Range rows) {
  const ConvArguments task = arguments;
  constexpr int64_t band = 256;
  for (int64_t row = rows.first; row < rows.last; ++row) {
    for (int64_t first = 0; first < task.channels; first += band) {
      const int64_t width = smaller(band, task.channels - first);
      Floats sums[band / lanes] = {};
      for (int64_t reader = task.reader_starts[row]; reader < task.reader_starts[row + 1]; ++reader) {
        const Array gradient = task.output + (task.readers[reader] / task.taps * task.channels + first);
        const float* weight = task.weight + task.readers[reader] % task.taps * task.channels + first;
        for_each_vector(width, [&](int64_t index, auto count) {
          sums[index / lanes] += load(gradient + index, count) * load(weight + index, count);
        });
      }
      for_each_vector(width, [&](int64_t index, auto count) {
        store(task.input_gradient + (row * task.width + first + index), sums[index / lanes], count);
      });
    }
  }
}

/// One thread as the team of a `DeltaTask`. The compiler vectorises the loops.
struct OneThread {
  Word* packed;  ///< Room for the largest operand.

  template <typename Function>
  void each(int count, Function function) const {
    each(1, count, [&](int /*row*/, int index) { function(index); });
  }

  template <typename Function>
  void each(int rows, int columns, Function function) const {
    for (int row = 0; row < rows; ++row) {
#pragma omp simd
      for (int column = 0; column < columns; ++column) function(row, column);
    }
  }

  template <typename Term, typename Function>
  void sum_rows(int rows, int columns, Term term, Function function) const {
    for (int row = 0; row < rows; ++row) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int column = 0; column < columns; ++column) sum += term(row, column);
      function(row, sum);
    }
  }

  [[gnu::noinline]] void multiply(ScratchMatrix out, ScratchMatrix left, ScratchMatrix right,
                                  bool adds) const {
    const int64_t inner = left.is_transposed ? left.rows : left.columns;
    const int64_t row_stride = left.is_transposed ? 1 : left.columns;
    if (right.is_transposed) pack<panel_columns>({{right.data}, right.rows, inner, right.columns, 1}, packed);
    const FloatMatrix result{out.data, out.columns, 1};
    multiply_panels<false>({.left = reinterpret_cast<const Word*>(left.data),
                            .panel_stride = panel_rows * row_stride,
                            .row_stride = row_stride,
                            .word_stride = left.is_transposed ? left.columns : 1,
                            .right = right.is_transposed ? packed : reinterpret_cast<const Word*>(right.data),
                            .right_panel_stride = right.is_transposed ? panel_columns * inner : panel_columns,
                            .right_word_stride = right.is_transposed ? panel_columns : right.columns,
                            .rows = out.rows,
                            .columns = out.columns,
                            .words = inner,
                            .addend = adds ? result : FloatMatrix{},
                            .out = result});
  }

  /// Forward substitution: row i of the inverse is unit row i, less the earlier rows weighted by row i.
  [[gnu::noinline]] static void invert(ScratchMatrix matrix) {
    constexpr int vectors = delta_chunk_tokens / lanes;
    Floats inverse[delta_chunk_tokens][vectors];
    for (int row = 0; row < matrix.rows; ++row) {
      Floats sums[vectors] = {};
      for (int earlier = 0; earlier < row; ++earlier) {
        for (int index = 0; index < vectors; ++index)
          sums[index] -= matrix[row][earlier] * inverse[earlier][index];
      }
      std::memcpy(inverse[row], sums, sizeof(sums));
      inverse[row][row / lanes][row % lanes] = 1;
      std::memcpy(matrix[row], inverse[row], matrix.columns * sizeof(float));
    }
  }

  static float read(float element) {
    return element;
  }
  static float read(uint16_t element) {
    return as<float>(uint32_t{element} << 16);
  }
  static void write(float& element, float value) {
    element = value;
  }
  static void write(uint16_t& element, float value) {
    const auto bits = as<uint32_t>(value);
    element = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
};

template <typename T>
[[gnu::flatten]] void delta_chunks(const DeltaChunks<T>& arguments, int64_t task, float* scratch) {
  const OneThread team{reinterpret_cast<Word*>(scratch + delta_scratch_floats)};
  DeltaTask<OneThread, T>(team, arguments, task, scratch).run();
}

/// Reads a head of queries or keys, and gives it the length `length`.
inline void load_normalised(Array head, int64_t width, float length, float* out) {
  const float squares = sum_over(width, [&](int64_t index, auto count) {
    return load(head + index, count) * load(head + index, count);
  });
  const float scale = length / __builtin_sqrtf(squares + l2_norm_epsilon);
  for_each_vector(width, [&](int64_t index, auto count) {
    store(out + index, load(head + index, count) * scale, count);
  });
}

/// Each task is one value head of one row. The first pass brings the state into the cache for the second.
[[gnu::flatten]] inline void delta_step(const DeltaStepArguments& arguments, Range tasks) {
  const DeltaStepArguments in = arguments;
  const DeltaShape shape = in.shape;
  for (int64_t task = tasks.first; task < tasks.last; ++task) {
    const int64_t row = task / shape.value_heads;
    const int64_t head = task % shape.value_heads;
    const Array token = in.qkv + row * shape.qkv_width();
    const Array query_head = token + head / (shape.value_heads / shape.key_heads) * shape.key_dim;
    float query[max_delta_dim];
    float key[max_delta_dim];
    load_normalised(query_head, shape.key_dim, 1 / __builtin_sqrtf(static_cast<float>(shape.key_dim)), query);
    load_normalised(query_head + shape.key_width(), shape.key_dim, 1, key);
    const float decay = __builtin_expf(in.log_decay[task]);
    float* const state =
        in.states + (in.slots[row] * shape.value_heads + head) * shape.key_dim * shape.value_dim;

    Floats updates[max_delta_dim / lanes] = {};
    for (int64_t line = 0; line < shape.key_dim; ++line) {
      for_each_vector(shape.value_dim, [&](int64_t index, auto count) {
        updates[index / lanes] += key[line] * load(state + line * shape.value_dim + index, count);
      });
    }
    const Array value = token + (2 * shape.key_width() + head * shape.value_dim);
    for_each_vector(shape.value_dim, [&](int64_t index, auto count) {
      updates[index / lanes] = in.beta[task] * (load(value + index, count) - decay * updates[index / lanes]);
    });
    Floats outputs[max_delta_dim / lanes] = {};
    for (int64_t line = 0; line < shape.key_dim; ++line) {
      for_each_vector(shape.value_dim, [&](int64_t index, auto count) {
        float* const place = state + line * shape.value_dim + index;
        __builtin_prefetch(place + shape.key_dim * shape.value_dim, 1, 2);
        const Floats next = decay * load(place, count) + key[line] * updates[index / lanes];
        store(place, next, count);
        outputs[index / lanes] += query[line] * next;
      });
    }
    for_each_vector(shape.value_dim, [&](int64_t index, auto count) {
      store(in.output + (task * shape.value_dim + index), outputs[index / lanes], count);
    });
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
