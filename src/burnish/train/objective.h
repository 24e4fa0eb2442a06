#pragma once

#include <functional>

#include "burnish/core/ragged.h"
#include "burnish/core/range.h"

namespace burnish {

/// What a model says at each output of some sequences, in their order. All are float32.
struct Scores {
  Tensor log_probs;  ///< [outputs]: of the next token. A classifier has none of these three.
  Tensor entropy;    ///< [outputs]
  Tensor is_top;     ///< [outputs]: 1 where the next token is the likeliest.
  Tensor values;     ///< [outputs, labels], from a classifier's head or a value head.
};

inline constexpr std::array score_fields{&Scores::log_probs, &Scores::entropy, &Scores::is_top,
                                         &Scores::values};

/// Which share of the sequences a loss is asked for.
struct Part {
  Range outputs;
  Range sequences;     ///< These two are not given to a per-token loss, whose part may cut sequences.
  Ragged by_sequence;  ///< Of the outputs.
};

/// A loss over some sequences, as a sum over parts. It weighs each token for the whole batch itself, so how
/// the parts fall does not change the sum. Autograd differentiates it, from the scores on.
struct Objective {
  std::function<Tensor(const Scores&, const Part&)> loss;

  /// Whether the loss is a sum over tokens. Then the head forms its gradients as it goes, and needs no second
  /// pass.
  bool per_token = true;

  int64_t unit = 1;       ///< This many adjacent sequences are never parted.
  int64_t untrained = 0;  ///< This many of the last sequences have no gradient, and are only scored.
  float temperature = 1;
};

}  // namespace burnish
