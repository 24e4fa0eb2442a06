#pragma once

#include "burnish/ops/cpu/kernels/head.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// Maps a float's bits to an integer that sorts in the same order. The function is its own inverse.
inline int32_t ordered(int32_t bits) {
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

/// Returns the lowest value such that all higher values have a total weight below `limit`, or else the
/// maximum. It bisects over all floats, because 32 passes over a cached row cost much less than sorting it.
template <typename Weight>
float lowest_kept(const float* values, int64_t length, float limit, Weight weight) {
  int64_t low = ordered(as<int32_t>(-infinity));
  int64_t high = ordered(as<int32_t>(largest(values, length)));
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    const auto bound = as<float>(ordered(middle));
    const float above = sum_over(length, [&](int64_t index, auto count) {
      return load(values + index, count) > bound ? weight(index, count) : Floats{};
    });
    if (above < limit) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return as<float>(ordered(high));
}

/// Returns the lowest processed logit that top-k, top-p and min-p keep. `probs` is scratch space for one row.
inline float truncation_threshold(const SamplerArguments& task, const float* values, float* probs) {
  const int64_t length = task.vocabulary;
  float threshold = -infinity;
  if (task.top_k > 0 && task.top_k < length) {
    threshold = lowest_kept(values, length, task.top_k, [](int64_t, int64_t) { return splat(1); });
  }
  if (task.top_p < 1) {
    const float top = largest(values, length);
    const float total = sum_over(length, [&](int64_t index, auto count) {
      const Floats loaded = load(values + index, count);
      const Floats prob = loaded < threshold ? Floats{} : exp(loaded - top);
      store(probs + index, prob, count);
      return prob;
    });
    const auto prob_at = [&](int64_t index, int64_t count) { return load(probs + index, count); };
    threshold = larger(threshold, lowest_kept(values, length, task.top_p * total, prob_at));
  }
  if (task.min_p > 0) threshold = larger(threshold, largest(values, length) + __builtin_logf(task.min_p));
  return threshold;
}

inline float gumbel_noise(uint32_t bits) {
  const float uniform = smaller((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -__builtin_logf(-__builtin_log1pf(-uniform));
}

/// Returns an upper bound on `gumbel_noise` without computing a logarithm. The noise is below -log(u), and a
/// float's bits, read as an integer, give a linear lower bound on its log2.
inline Floats noise_bound(Words bits) {
  const Floats half_bits = __builtin_convertvector(as<Integers>(bits >> 1), Floats) + 0.25F;
  const Floats log2_uniform =
      __builtin_convertvector(as<Integers>(half_bits), Floats) * 0x1p-23F - (127 + 31);
  return 0.01F - log2_uniform * 0.69314718F;
}

/// The exact noise is computed only for the few tokens whose upper bound beats the best score so far.
inline int64_t gumbel_max(const float* values, int64_t length, float threshold, RandomKey key) {
  constexpr int64_t block = 128;
  float best = -infinity;
  int64_t winner = 0;
  for (int64_t first = 0; first < length; first += block) {
    const int64_t size = smaller(block, length - first);
    float bounds[block];
    for_each_vector(size, [&](int64_t index, auto count) {
      const Floats loaded = load(values + first + index, count);
      const Floats bound = loaded + noise_bound(random_bits(key, lane_indices(first + index)));
      store(bounds + index, loaded < threshold ? splat(-infinity) : bound);
    });
    if (largest(bounds, size) <= best) continue;
    for (int64_t token = first; token < first + size; ++token) {
      if (bounds[token - first] <= best) continue;
      const float score = values[token] + gumbel_noise(random_bits(key, static_cast<uint32_t>(token)));
      if (score > best) {
        best = score;
        winner = token;
      }
    }
  }
  return winner;
}

inline int64_t argmax(const float* values, int64_t length) {
  const float top = largest(values, length);
  int64_t token = 0;
  while (token + 1 < length && values[token] != top) ++token;
  return token;
}

[[gnu::flatten]] inline void sample(const SamplerArguments& task, Range rows, float* scratch) {
  const int64_t length = task.vocabulary;
  const bool greedy = task.temperature == 0;
  const float temperature = greedy ? 1 : task.temperature;
  const float penalty = task.repetition_penalty;
  for (int64_t row = rows.first; row < rows.last; ++row) {
    const float* logits = task.logits + row * length;
    const Softmax softmax = online_softmax(logits, length, temperature);
    for_each_vector(length, [&](int64_t index, auto count) {
      store(scratch + index, load(logits + index, count) / temperature, count);
    });
    for (int64_t token = 0; penalty != 1 && token < length; ++token) {
      if (!task.seen[row * length + token]) continue;
      scratch[token] = (logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty) / temperature;
    }
    const int64_t token =
        greedy ? argmax(scratch, length)
               : gumbel_max(scratch, length, truncation_threshold(task, scratch, scratch + length),
                            derive_key(task.keys[row], task.positions[row]));
    task.tokens[row] = token;
    task.log_probs[row] = (logits[token] - softmax.top) / temperature - softmax.log_total;
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
