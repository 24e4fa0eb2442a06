#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// transformers' logit processors, applied in its order: repetition penalty, temperature, top-k, top-p,
/// min-p. Tokens that tie with the last one kept are kept too.
struct SamplingParams {
  float temperature = 1;  ///< 0 decodes greedily, and breaks ties by the lowest id.
  int64_t top_k = 0;      ///< 0 disables top-k.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
};

struct SamplerInputs {
  Tensor logits;     ///< [rows, vocabulary] float32. The sampler does not modify them.
  Tensor keys;       ///< [rows] int64: the bits of each sequence's RandomKey.
  Tensor positions;  ///< [rows] int64.
  /// [rows, vocabulary] bool: the tokens to which the repetition penalty applies, if there is one.
  Tensor seen;
};

struct SamplerOutput {
  Tensor tokens;  ///< [rows] int64. Always within the vocabulary, even if the logits are NaN.

  /// [rows] float32: the tokens' log-probabilities as the head computes them. Only the temperature applies
  /// (1 when greedy), and none of the other processors.
  Tensor log_probs;
};

/// Samples by the Gumbel-max trick. Among the tokens that pass the filters, it picks the one with the largest
/// processed logit - log(-log1p(-u)), where u = (random_bits(derive_key(key, position), token) + 0.5) / 2^32,
/// clamped below 1.
SamplerOutput sample(Backend backend, const SamplerInputs& inputs, const SamplingParams& rule);

}  // namespace burnish::ops
