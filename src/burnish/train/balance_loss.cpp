#include "burnish/train/balance_loss.h"

#include <set>

namespace burnish {

BalanceLoss::BalanceLoss(const ModuleTraits& traits, std::span<const Sequence> sequences, at::Device device)
    : experts_per_token_(traits.experts_per_token) {
  std::set<int64_t> batches;
  for (const Sequence& sequence : sequences) batches.insert(sequence.batch);
  batches_ = std::ssize(batches);
  picks_ = at::zeros({*batches.rbegin() + 1, traits.experts}, at::device(device).dtype(at::kFloat));
}

Tensor BalanceLoss::batch_of_each_token(std::span<const Sequence> sequences) const {
  std::vector<int64_t> batches;
  for (const Sequence& sequence : sequences) batches.insert(batches.end(), sequence.inputs(), sequence.batch);
  return to_tensor(batches, picks_.device());
}

void BalanceLoss::count(std::span<const Sequence> sequences, const Tensor& router_logits) {
  const Tensor experts = std::get<1>(router_logits.detach().topk(experts_per_token_));
  const Tensor places = (experts + batch_of_each_token(sequences).unsqueeze(1) * picks_.size(1)).flatten();
  picks_.view({-1}).add_(places.bincount({}, picks_.numel()));
}

Tensor BalanceLoss::share(std::span<const Sequence> sequences, const Tensor& router_logits) const {
  const Tensor routed = (picks_.sum(1, /*keepdim=*/true) / experts_per_token_).clamp_min(1);
  const Tensor weights = picks_.size(1) * picks_ / routed.square();
  return (router_logits.softmax(2, at::kFloat).sum(0) *
          weights.index_select(0, batch_of_each_token(sequences)))
      .sum();
}

}  // namespace burnish
