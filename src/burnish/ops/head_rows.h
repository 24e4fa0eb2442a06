#pragma once

#include "burnish/ops/head.h"

namespace burnish::ops {

/// What a fused back end learns from one chunk's logits, and needs again for their gradients.
struct RowScores {
  TokenScores scores;
  Tensor log_sum_exp;  ///< [chunk] float32, of the logits divided by the temperature.
};

}  // namespace burnish::ops
