#pragma once

#include <set>
#include <span>

#include "burnish/model/model.h"
#include "burnish/parallel/group.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// The experts' load-balancing loss, as in Switch Transformers: experts · Σ f · P, where f is an expert's
/// picks for each token and P its mean probability. Both are pooled over all the layers and tokens of one
/// `Sequence::batch`. Once a batch's picks are counted, its loss is a sum over its tokens.
class BalanceLoss {
 public:
  /// One micro-batch's part. It counts its picks when they are first needed.
  class Part final : public RouterLoss {
   public:
    /// `rows` has each sequence's rows among the micro-batch's `tokens`.
    Part(BalanceLoss& loss, std::span<const Sequence> sequences, std::span<const std::vector<int32_t>> rows,
         int64_t tokens);

    void observe(int64_t layer, const Tensor& probabilities) override;
    Tensor gradient() override;

    /// Counts `picks`, unless that is done.
    void count();

    Tensor picks;  ///< [tokens, layers, experts per token]. It may be filled in later.

   private:
    BalanceLoss& loss_;
    Tensor batches_;     ///< [its batches] int64
    Tensor membership_;  ///< [its batches, tokens] float32: how many sequences of the batch have the token.
    std::set<int64_t> observed_;
    bool is_counted_ = false;
  };

  /// `batch_weight` is that of each batch's loss, before the model's coefficient.
  BalanceLoss(const Model& model, std::span<const Sequence> sequences, double batch_weight);

  /// Sums the ranks' counts, which are then final, and discards the probabilities so far.
  void finish_counting(const Group& ranks);

  /// This rank's share of the batches' mean loss.
  Tensor mean() const;

  /// What multiplies the mean in the whole loss.
  double weight() const { return weight_ * static_cast<double>(batch_count_); }

 private:
  /// [batches, experts]: the gradient of each batch's loss with respect to a probability.
  Tensor slopes() const;

  int64_t experts_per_token_;
  double weight_;
  int64_t batch_count_ = 0;
  Tensor own_layers_;  ///< int64: those that this rank runs, if it does not run all.
  Tensor picks_;       ///< [batches, experts] float32, like the next.
  Tensor probabilities_;
  bool is_counted_ = false;
};

}  // namespace burnish
