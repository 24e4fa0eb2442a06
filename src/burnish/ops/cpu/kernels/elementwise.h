#pragma once

// Elementwise kernels. Each copies its arguments into a local variable, which no store can alias, so they
// stay in registers.

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

inline Floats sigmoid(Floats x) {
  // The clamp prevents subnormal results, which would slow down the matrix products that read them.
  return 1 / (1 + exp(smaller(splat(60), -x)));
}

struct ValueAndSlope {
  Floats value;
  Floats slope;
};

inline ValueAndSlope silu(Floats x) {
  const Floats gate = sigmoid(x);
  return {x * gate, gate + x * gate * (1 - gate)};
}

/// (1 + tanh(y)) / 2 is sigmoid(2y), so GELU is x * sigmoid(linear * x + cubic * x^3).
inline ValueAndSlope gelu_tanh(Floats x) {
  constexpr float linear = 1.5957691216F;  // 2 * sqrt(2 / pi)
  constexpr float cubic = linear * 0.044715F;
  const Floats gate = sigmoid(x * (linear + cubic * x * x));
  return {x * gate, gate + x * gate * (1 - gate) * (linear + 3 * cubic * x * x)};
}

template <ValueAndSlope (*activation)(Floats)>
[[gnu::flatten]] void gated(const ActivationArguments& arguments, Range rows) {
  const ActivationArguments task = arguments;
  for (int64_t start = rows.first * task.width; start < rows.last * task.width; start += task.width) {
    for_each_vector(task.width, [&](int64_t index, auto count) {
      const int64_t place = 2 * start + index;
      const ValueAndSlope gate = activation(load(task.input + place, count));
      const Floats up = load(task.input + place + task.width, count);
      if (task.output_gradient.data) {
        const Floats grad_output = load(task.output_gradient + start + index, count);
        store(task.input_gradient + place, grad_output * up * gate.slope, count);
        store(task.input_gradient + place + task.width, grad_output * gate.value, count);
      }
      if (task.output.data) store(task.output + start + index, gate.value * up, count);
    });
  }
}

[[gnu::flatten]] inline void gelu(const ActivationArguments& arguments, Range rows) {
  const ActivationArguments task = arguments;
  for (int64_t start = rows.first * task.width; start < rows.last * task.width; start += task.width) {
    for_each_vector(task.width, [&](int64_t index, auto count) {
      const ValueAndSlope activated = gelu_tanh(load(task.input + start + index, count));
      if (task.output_gradient.data) {
        const Floats grad_output = load(task.output_gradient + start + index, count);
        store(task.input_gradient + start + index, grad_output * activated.slope, count);
      }
      if (task.output.data) store(task.output + start + index, activated.value, count);
    });
  }
}

inline void rotate_head(Array head, int64_t half, const float* rotation, float direction) {
  for_each_vector(half, [&](int64_t index, auto count) {
    const Floats cosine = load(rotation + index, count);
    const Floats sine = load(rotation + half + index, count) * direction;
    const Floats low = load(head + index, count);
    const Floats high = load(head + half + index, count);
    store(head + index, low * cosine - high * sine, count);
    store(head + half + index, high * cosine + low * sine, count);
  });
}

inline void store_heads(Array cache, int64_t slot, Array source, AttentionShape heads) {
  for (int64_t head = 0; head < heads.num_kv_heads; ++head) {
    const int64_t entry = (slot / page_tokens * heads.num_kv_heads + head) * page_tokens + slot % page_tokens;
    std::memcpy((cache + entry * heads.head_dim).data, (source + head * heads.head_dim).data,
                heads.head_dim * (cache.is_bfloat16 ? 2 : 4));
  }
}

[[gnu::flatten]] inline void rope_and_store(const RopeArguments& task, Range rows) {
  const AttentionShape heads = task.heads;
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const Array token = task.qkv + row * heads.qkv_width();
    for (int64_t head = 0; task.rotation && head < heads.num_heads + heads.num_kv_heads; ++head) {
      rotate_head(token + head * heads.head_dim, task.rotation_width / 2,
                  task.rotation + row * task.rotation_width, task.direction);
    }
    if (!task.slots) continue;
    store_heads(task.keys, task.slots[row], token + heads.query_width(), heads);
    store_heads(task.values, task.slots[row], token + heads.query_width() + heads.key_width(), heads);
  }
}

[[gnu::flatten]] inline void dropout(const DropoutArguments& arguments, Range rows) {
  const DropoutArguments task = arguments;
  const auto threshold = static_cast<uint32_t>(__builtin_ceil(task.probability * 0x1p32));
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const RandomKey key = derive_key(task.keys[row], task.site);
    for_each_vector(task.width, [&](int64_t index, auto count) {
      const int64_t place = row * task.width + index;
      const Floats kept = load(task.input + place, count) / (1 - task.probability);
      store(task.output + place, random_bits(key, lane_indices(index)) < threshold ? Floats{} : kept, count);
    });
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
