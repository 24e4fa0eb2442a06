#pragma once

#include <span>

#include "burnish/model/module.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// The experts' load-balancing loss, as in Switch Transformers: experts · Σ f · P, where f is an expert's
/// picks for each token and P its mean probability. Both are pooled over all the layers and tokens of one
/// `Sequence::batch`. Once a batch's picks are counted, its loss is a sum over its tokens.
class BalanceLoss {
 public:
  BalanceLoss(const ModuleTraits& traits, std::span<const Sequence> sequences, at::Device device);

  /// Counts the picks of some of the sequences. `router_logits` is [layers, their tokens, experts].
  void count(std::span<const Sequence> sequences, const Tensor& router_logits);

  /// These sequences' share of the sum of the batches' losses. Their batches must be fully counted.
  Tensor share(std::span<const Sequence> sequences, const Tensor& router_logits) const;

  /// [batches, experts], for summing over ranks.
  const Tensor& picks() const { return picks_; }
  int64_t batches() const { return batches_; }

 private:
  Tensor batch_of_each_token(std::span<const Sequence> sequences) const;

  int64_t experts_per_token_;
  int64_t batches_ = 0;
  Tensor picks_;
};

}  // namespace burnish
