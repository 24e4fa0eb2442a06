#pragma once

// Each filter keeps the tokens whose penalised logit reaches some threshold, so no sort is needed. Without a
// filter the row is read only once.

#include "burnish/core/random.h"
#include "burnish/ops/cuda/kernels/softmax.cuh"

namespace burnish::ops::cuda {

/// Maps a float to an unsigned integer that sorts in the same order.
__device__ __forceinline__ uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordered(uint32_t bits) {
  return __uint_as_float(bits >> 31 != 0 ? bits & 0x7fffffffU : ~bits);
}

/// Samples a token from one row. All threads of the block must make each call together.
class RowSampler {
 public:
  __device__ __forceinline__ explicit RowSampler(const Sample& in)
      : in_(in),
        row_(row_of(in.logits, blockIdx.x, in.vocabulary)),
        seen_(row_of(in.seen, blockIdx.x, in.vocabulary)),
        key_(derive_key(in.keys[blockIdx.x], in.positions[blockIdx.x])),
        scale_(1.0F / in.temperature) {}

  struct SampledToken {
    int token;
    float log_prob;
  };

  __device__ __forceinline__ SampledToken sample() const {
    const bool filters = !in_.is_greedy;
    float threshold = -INFINITY;
    if (filters && in_.top_k > 0 && in_.top_k < in_.vocabulary)
      threshold = fmaxf(threshold, kth_largest(in_.top_k));

    SoftmaxSums top_k = SoftmaxSums::none();
    if (filters && (in_.top_p < 1 || in_.min_p > 0)) {
      top_k = sums_above(threshold);
      threshold = fmaxf(threshold, top_k.largest + logf(in_.min_p) * in_.temperature);
    }

    // Top-p uses rejection sampling. If the sampled token is in the nucleus, it is also the Gumbel-max of the
    // nucleus. Otherwise it and all tokens that are no more likely are excluded, and sampling repeats with
    // the same noise.
    while (true) {
      const SampledToken sampled = sample_above(threshold);
      if (!filters || in_.top_p >= 1) return sampled;
      const float above = nextafterf(penalised(sampled.token, row_.data[sampled.token]), INFINITY);
      const float likelier = sums_above(above).total;
      const bool is_outside = likelier > 0 && likelier >= in_.top_p * top_k.total;
      // The threshold must increase, so that the loop ends for any logits.
      if (!(is_outside && above > threshold)) return sampled;
      threshold = above;
    }
  }

 private:
  static constexpr int threads = threads_of<Sample>;

  struct Candidate {
    float score;
    int token;
  };

  __device__ __forceinline__ float penalised(int token, float logit) const {
    if (token >= seen_.size || !seen_.data[token]) return logit;
    return logit < 0 ? logit * in_.repetition_penalty : logit / in_.repetition_penalty;
  }

  /// Applies the repetition penalty, and replaces NaN and logits below `threshold` by -inf.
  __device__ __forceinline__ Logits kept(Logits logits, float threshold) const {
    if (seen_.size > 0) {
#pragma unroll
      for (int i = 0; i < logits_per_thread; ++i)
        logits.values[i] = penalised(logits.first_token + i, logits.values[i]);
    }
#pragma unroll
    for (float& logit : logits.values) logit = logit >= threshold ? logit : -INFINITY;
    return logits;
  }

  /// Radix selection, with one pass per byte, starting from the most significant.
  __device__ __forceinline__ float kth_largest(uint32_t rank) const {
    constexpr int digits = 256;
    auto& counts = shared<uint32_t[digits]>();
    uint32_t found = 0;
    uint32_t found_mask = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < digits) counts[threadIdx.x] = 0;
      __syncthreads();
      for_each_chunk<threads>(row_, [&](const Logits& raw) {
        const Logits logits = kept(raw, -INFINITY);
#pragma unroll
        for (const float logit : logits.values) {
          const uint32_t bits = to_ordered(logit);
          if ((bits & found_mask) == found) atomicAdd(&counts[(bits >> shift) % digits], 1U);
        }
      });
      __syncthreads();
      uint32_t digit = digits - 1;
      for (; digit > 0 && counts[digit] < rank; --digit) rank -= counts[digit];
      found |= digit << shift;
      found_mask |= (digits - 1U) << shift;
      __syncthreads();
    }
    return from_ordered(found);
  }

  /// The maximum logit passes any threshold that another logit passes, so the totals for different thresholds
  /// have the same scale and can be compared.
  __device__ __forceinline__ SoftmaxSums sums_above(float threshold) const {
    SoftmaxSums sums = SoftmaxSums::none();
    for_each_chunk<threads>(row_, [&](const Logits& raw) { sums.add(kept(raw, threshold), scale_); });
    return sums.over_block<threads>(scale_);
  }

  /// Returns the token's logit plus its Gumbel noise, or -inf if that is certainly below `to_beat`.
  __device__ __forceinline__ float score(int token, float logit, float to_beat) const {
    if (in_.is_greedy) return logit;
    const float bits = static_cast<float>(random_bits(key_, static_cast<uint32_t>(token)));
    const float uniform = fminf((bits + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F);
    // The noise is below -log(uniform). This bound avoids two exact logarithms for nearly every token.
    if (logit * scale_ + (0.01F - __logf(uniform)) < to_beat) return -INFINITY;
    return logit * scale_ - logf(-log1pf(-uniform));
  }

  __device__ __forceinline__ SampledToken sample_above(float threshold) const {
    SoftmaxSums sums = SoftmaxSums::none();
    Candidate best = {-INFINITY, 0};
    for_each_chunk<threads>(row_, [&](const Logits& raw) {
      sums.add(raw, scale_);
      const Logits logits = kept(raw, threshold);
      // Starting from the lowest finite score skips the tokens that were filtered out.
      const float to_beat = fmaxf(warp_reduce(best.score, Max()), -FLT_MAX);
#pragma unroll
      for (int i = 0; i < logits_per_thread; ++i) {
        const int token = logits.first_token + i;
        const Candidate candidate = {score(token, logits.values[i], to_beat), token};
        if (candidate.score > best.score) best = candidate;
      }
    });
    best = block_reduce<threads>(best, [](Candidate left, Candidate right) {
      return left.score > right.score || (left.score == right.score && left.token < right.token) ? left
                                                                                                 : right;
    });
    return {best.token, sums.over_block<threads>(scale_).log_prob(row_.data[best.token], scale_)};
  }

  const Sample& in_;
  Row<const float> row_;
  Row<const bool> seen_;
  RandomKey key_;
  float scale_;
};

__device__ __forceinline__ void run(const Sample& in) {
  const RowSampler::SampledToken sampled = RowSampler(in).sample();
  if (threadIdx.x != 0) return;
  in.tokens[blockIdx.x] = sampled.token;
  in.log_probs[blockIdx.x] = sampled.log_prob;
}

}  // namespace burnish::ops::cuda
