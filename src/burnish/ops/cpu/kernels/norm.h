#pragma once

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

inline Floats gain(const NormArguments& norm, int64_t index, int64_t count) {
  return load(norm.weight + index, count) + norm.weight_offset;
}

/// Reads a normalised row: it subtracts the mean (for LayerNorm only) and divides by the root mean square.
struct NormalisedRow {
  const float* values;
  float mean = 0;
  float scale = 1;

  NormalisedRow(const float* row, const NormArguments& norm) : values(row) {
    if (norm.bias.data) {
      mean = sum_over(norm.width, [&](int64_t index, auto count) { return at(index, count); }) / norm.width;
    }
    const float squares =
        sum_over(norm.width, [&](int64_t index, auto count) { return at(index, count) * at(index, count); });
    scale = 1 / __builtin_sqrtf(squares / norm.width + norm.epsilon);
  }

  Floats at(int64_t index, int64_t count) const { return (load(values + index, count) - mean) * scale; }
};

[[gnu::flatten]] inline void add_norm(const NormForward& arguments, Range rows) {
  const NormForward task = arguments;
  const NormArguments norm = task.norm;
  for (int64_t start = rows.first * norm.width; start < rows.last * norm.width; start += norm.width) {
    if (task.delta.data) {
      for_each_vector(norm.width, [&](int64_t index, auto count) {
        const int64_t place = start + index;
        store(task.sum + place, load(task.residual + place, count) + load(task.delta + place, count), count);
      });
    }
    const NormalisedRow row(task.sum + start, norm);
    for_each_vector(norm.width, [&](int64_t index, auto count) {
      const Floats weighted = row.at(index, count) * gain(norm, index, count);
      store(task.normed + start + index,
            norm.bias.data ? weighted + load(norm.bias + index, count) : weighted, count);
    });
  }
}

[[gnu::flatten]] inline void add_norm_backward(const NormBackward& arguments, Range rows, float* totals) {
  const NormBackward task = arguments;
  const int64_t width = task.norm.width;
  for (int64_t start = rows.first * width; start < rows.last * width; start += width) {
    const NormalisedRow row(task.sum + start, task.norm);
    const auto grad_output = [&](int64_t index, int64_t count) {
      return load(task.normed_gradient + start + index, count);
    };
    const auto weighted = [&](int64_t index, int64_t count) {
      return grad_output(index, count) * gain(task.norm, index, count);
    };
    const float mean = task.norm.bias.data ? sum_over(width, weighted) / width : 0;
    const float projection =
        sum_over(width,
                 [&](int64_t index, auto count) { return weighted(index, count) * row.at(index, count); }) /
        width;

    for_each_vector(width, [&](int64_t index, auto count) {
      const Floats values = row.at(index, count);
      Floats result = (weighted(index, count) - values * projection - mean) * row.scale;
      if (task.sum_gradient) result += load(task.sum_gradient + start + index, count);
      store(task.result + start + index, result, count);
      if (!totals) return;
      store(totals + index, load(totals + index, count) + grad_output(index, count) * values, count);
      store(totals + width + index, load(totals + width + index, count) + grad_output(index, count), count);
    });
  }
}

/// One query or key head of one token.
struct NormedHead {
  bool is_key;
  NormArguments norm;
  Array in_qkv, unnormed;

  NormedHead(const QkNormArguments& task, int64_t row, int64_t head)
      : is_key(head >= task.heads.num_heads),
        norm(is_key ? task.key_norm : task.query_norm),
        in_qkv(task.qkv + (row * task.heads.qkv_width() + head * norm.width)),
        unnormed(task.unnormed +
                 (row * (task.heads.num_heads + task.heads.num_kv_heads) + head) * norm.width) {}

  /// The reciprocal of the root mean square of `values`.
  float scale_of(Array values) const {
    const float squares = sum_over(norm.width, [&](int64_t index, auto count) {
      const Floats loaded = load(values + index, count);
      return loaded * loaded;
    });
    return 1 / __builtin_sqrtf(squares / norm.width + norm.epsilon);
  }
};

[[gnu::flatten]] inline void qk_norm(const QkNormArguments& task, int64_t row) {
  for (int64_t number = 0; number < task.heads.num_heads + task.heads.num_kv_heads; ++number) {
    const NormedHead head(task, row, number);
    const float scale = head.scale_of(head.in_qkv);
    for_each_vector(head.norm.width, [&](int64_t index, auto count) {
      const Floats input = load(head.in_qkv + index, count);
      store(head.unnormed + index, input, count);
      store(head.in_qkv + index, input * scale * gain(head.norm, index, count), count);
    });
  }
}

[[gnu::flatten]] inline void qk_norm_backward(const QkNormArguments& task, int64_t row, float* totals) {
  const int64_t width = task.heads.head_dim;
  for (int64_t number = 0; number < task.heads.num_heads + task.heads.num_kv_heads; ++number) {
    const NormedHead head(task, row, number);
    const float scale = head.scale_of(head.unnormed);
    const auto normed = [&](int64_t index, auto count) { return load(head.unnormed + index, count) * scale; };
    const auto weighted = [&](int64_t index, auto count) {
      return load(head.in_qkv + index, count) * gain(head.norm, index, count);
    };
    const float projection =
        sum_over(width,
                 [&](int64_t index, auto count) { return weighted(index, count) * normed(index, count); }) /
        width;

    for_each_vector(width, [&](int64_t index, auto count) {
      const Floats values = normed(index, count);
      if (totals) {
        float* const total = totals + (head.is_key ? width : 0) + index;
        store(total, load(total, count) + load(head.in_qkv + index, count) * values, count);
      }
      store(head.in_qkv + index, (weighted(index, count) - values * projection) * scale, count);
    });
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
