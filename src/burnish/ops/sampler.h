#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// transformers' logit processors, applied in its order: repetition penalty, temperature, top-k, top-p,
/// min-p. Tokens that tie with the last one kept are kept too.
struct SamplingRule {
  float temperature = 1;  ///< 0 takes the likeliest token, the lowest id among equals.
  int64_t top_k = 0;      ///< 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
};

struct SamplerInputs {
  Tensor logits;     ///< [rows, vocabulary] float32. They do not change.
  Tensor keys;       ///< [rows] int64: the bits of each sequence's RandomKey.
  Tensor positions;  ///< [rows] int64.
  Tensor seen;       ///< [rows, vocabulary] bool. Needed only for a repetition penalty.
};

struct Sampled {
  Tensor tokens;  ///< [rows] int64. Always within the vocabulary, even if the logits are NaN.
                  /// [rows] float32, as the head gives it: at the temperature (1 for 0), and no other rule.
  Tensor log_probs;
};

/// Gumbel-max: the kept token with the largest processed logit - log(-log1p(-u)), where
/// u = (random_bits(derive_key(key, position), token) + 0.5) / 2^32, held below 1.
Sampled sample(Backend backend, const SamplerInputs& inputs, const SamplingRule& rule);

}  // namespace burnish::ops
