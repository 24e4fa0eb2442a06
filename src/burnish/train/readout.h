#pragma once

#include "burnish/model/model.h"
#include "burnish/ops/head.h"
#include "burnish/train/objective.h"

namespace burnish {

/// Takes one micro-batch's final state through the heads and an objective.
class HeadReadout {
 public:
  /// `targets` [outputs] are the tokens to score. Without them the language head is left out.
  HeadReadout(const Model& model, const Batch& batch, const Tensor& state, const Tensor& targets,
              float temperature, int64_t chunk_tokens);

  Scores score() const;

  struct Learned {
    Scores scores;
    Tensor loss;
    Tensor state_gradient;
  };

  /// Adds the heads' gradients.
  Learned learn(const Objective& objective, const Part& part) const;

 private:
  Tensor values() const;

  const Heads& heads_;
  BlockContext context_;
  ops::HeadInputs inputs_;
};

}  // namespace burnish
