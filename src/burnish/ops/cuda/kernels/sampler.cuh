#pragma once

// Every filter keeps the tokens whose penalised logit reaches some floor, so nothing is sorted. With no
// filter the row is read once.

#include "burnish/core/random.h"
#include "burnish/ops/cuda/kernels/softmax.cuh"

namespace burnish::ops::cuda {

/// Bits that order as the floats do.
__device__ __forceinline__ uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordered(uint32_t bits) {
  return __uint_as_float(bits >> 31 != 0 ? bits & 0x7fffffffU : ~bits);
}

/// The block's view of one row. All threads make each call together.
class RowSampler {
 public:
  __device__ __forceinline__ explicit RowSampler(const Sample& in)
      : in_(in),
        row_(row_of(in.logits, blockIdx.x, in.vocabulary)),
        seen_(row_of(in.seen, blockIdx.x, in.vocabulary)),
        key_(derive_key(in.keys[blockIdx.x], in.positions[blockIdx.x])),
        scale_(1.0F / in.temperature) {}

  struct Drawn {
    int token;
    float log_prob;
  };

  __device__ __forceinline__ Drawn sample() const {
    const bool filters = !in_.is_greedy;
    float floor = -INFINITY;
    if (filters && in_.top_k > 0 && in_.top_k < in_.vocabulary) floor = fmaxf(floor, kth_largest(in_.top_k));

    SoftmaxSums top_k = SoftmaxSums::none();
    if (filters && (in_.top_p < 1 || in_.min_p > 0)) {
      top_k = sums_from(floor);
      floor = fmaxf(floor, top_k.largest + logf(in_.min_p) * in_.temperature);
    }

    // A winner inside the nucleus is also the nucleus's winner. One outside rules out all that are no
    // likelier, and the draw is held again with the same noise.
    while (true) {
      const Drawn drawn = draw_from(floor);
      if (!filters || in_.top_p >= 1) return drawn;
      const float above = nextafterf(penalised(drawn.token, row_.data[drawn.token]), INFINITY);
      const float likelier = sums_from(above).total;
      const bool is_outside = likelier > 0 && likelier >= in_.top_p * top_k.total;
      // The floor must rise, so that the loop ends whatever the logits hold.
      if (!(is_outside && above > floor)) return drawn;
      floor = above;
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

  /// Penalises the logits, and makes those under `floor`, or NaN, minus infinity.
  __device__ __forceinline__ Logits kept(Logits logits, float floor) const {
    if (seen_.size > 0) {
#pragma unroll
      for (int i = 0; i < logit_run; ++i)
        logits.values[i] = penalised(logits.first_token + i, logits.values[i]);
    }
#pragma unroll
    for (float& logit : logits.values) logit = logit >= floor ? logit : -INFINITY;
    return logits;
  }

  /// Radix selection, a byte a pass from the highest.
  __device__ __forceinline__ float kth_largest(uint32_t rank) const {
    constexpr int digits = 256;
    auto& counts = shared<uint32_t[digits]>();
    uint32_t found = 0;
    uint32_t found_mask = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < digits) counts[threadIdx.x] = 0;
      __syncthreads();
      for_each_run<threads>(row_, [&](const Logits& raw) {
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

  /// Whenever a token reaches `floor`, the likeliest does, so the totals of different floors compare.
  __device__ __forceinline__ SoftmaxSums sums_from(float floor) const {
    SoftmaxSums sums = SoftmaxSums::none();
    for_each_run<threads>(row_, [&](const Logits& raw) { sums.add(kept(raw, floor), scale_); });
    return sums.over_block<threads>(scale_);
  }

  /// The token's logit with its noise, or minus infinity if that is surely under `to_beat`.
  __device__ __forceinline__ float score(int token, float logit, float to_beat) const {
    if (in_.is_greedy) return logit;
    const float bits = static_cast<float>(random_bits(key_, static_cast<uint32_t>(token)));
    const float uniform = fminf((bits + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F);
    // The noise is under -log(uniform), which spares nearly every token two exact logarithms.
    if (logit * scale_ + (0.01F - __logf(uniform)) < to_beat) return -INFINITY;
    return logit * scale_ - logf(-log1pf(-uniform));
  }

  __device__ __forceinline__ Drawn draw_from(float floor) const {
    SoftmaxSums sums = SoftmaxSums::none();
    Candidate best = {-INFINITY, 0};
    for_each_run<threads>(row_, [&](const Logits& raw) {
      sums.add(raw, scale_);
      const Logits logits = kept(raw, floor);
      // Starting from the lowest finite score passes over the tokens that were filtered out.
      const float to_beat = fmaxf(warp_reduce(best.score, Larger()), -FLT_MAX);
#pragma unroll
      for (int i = 0; i < logit_run; ++i) {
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
  const RowSampler::Drawn drawn = RowSampler(in).sample();
  if (threadIdx.x != 0) return;
  in.tokens[blockIdx.x] = drawn.token;
  in.log_probs[blockIdx.x] = drawn.log_prob;
}

}  // namespace burnish::ops::cuda
