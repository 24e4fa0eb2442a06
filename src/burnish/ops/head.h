#pragma once

#include <functional>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// The language-model head: logits = cap(scale · (hidden · weightᵀ + bias)) / temperature, in float32. The
/// fused back ends hold the logits of only one chunk of tokens at a time.
struct HeadInputs {
  Tensor hidden;   ///< [tokens, width] in the compute dtype.
  Tensor weight;   ///< [vocabulary, width] in the compute dtype. If absent, `hidden` holds the logits.
  Tensor targets;  ///< [tokens] int64.
  float temperature = 1;
  int64_t chunk_tokens = 512;  ///< The maximum number of tokens in a chunk.
  Tensor bias;                 ///< [vocabulary] in the compute dtype, or absent.
  float scale = 1;
  float cap = 0;  ///< Above 0, cap(x) is cap · tanh(x / cap).

  /// For distillation: writes a teacher's logits for the tokens from `first` on into `out` [tokens,
  /// vocabulary] float32. The temperature divides them too.
  std::function<void(int64_t first, const Tensor& out)> teacher_logits;
  float beta = 1;  ///< As in `divergence`.

  int64_t vocabulary() const { return weight.defined() ? weight.size(0) : hidden.size(1); }
};

/// Writes the logits of some rows of `inputs.hidden`, before the temperature, into `out` [rows, vocabulary].
void head_logits(Backend backend, const HeadInputs& inputs, const Tensor& hidden, const Tensor& out);

/// The head's per-token outputs, each [tokens] float32.
struct TokenScores {
  Tensor log_probs;  ///< The log-probabilities of the targets.
  Tensor entropy;
  Tensor is_argmax;   ///< 1 where no logit is above the target's, else 0.
  Tensor divergence;  ///< From the teacher, if there is one.
};

/// The loss's gradients with respect to `TokenScores`, each [tokens] float32. `entropy` is optional.
/// A loss on the `divergence` may use no other score.
struct ScoreGradients {
  Tensor log_probs;
  Tensor entropy;
  Tensor divergence;
};

/// The scores of one chunk of logits, with what a back end saves for the backward pass.
struct RowScores {
  TokenScores scores;
  Tensor log_sum_exp;  ///< [chunk] float32: the log-sum-exp of logits / temperature.
};

TokenScores head_scores(Backend backend, const HeadInputs& inputs);

/// Given the scores of the chunk that starts at token `first`, returns that chunk's gradients.
using ChunkGradients = std::function<ScoreGradients(int64_t first, const TokenScores& scores)>;

struct HeadBackward {
  TokenScores scores;
  Tensor hidden_gradient;  ///< [tokens, width] in the compute dtype.
};

/// Computes scores and gradients in one pass, and accumulates into the optional `weight_gradient`
/// [vocabulary, width] float32. A per-token loss is differentiated inside `gradients`. Any other loss calls
/// `head_scores` first and returns slices of its gradients here, so its logits are computed twice.
HeadBackward head_backward(Backend backend, const HeadInputs& inputs, const ChunkGradients& gradients,
                           const Tensor& weight_gradient, const Tensor& bias_gradient = {});

}  // namespace burnish::ops
