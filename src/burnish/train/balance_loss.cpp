#include "burnish/train/balance_loss.h"

#include <utility>

namespace burnish {
namespace {

std::vector<int64_t> batches_of(std::span<const Sequence> sequences) {
  std::set<int64_t> batches;
  for (const Sequence& sequence : sequences) batches.insert(sequence.batch);
  return {batches.begin(), batches.end()};
}

}  // namespace

BalanceLoss::Part::Part(BalanceLoss& loss, std::span<const Sequence> sequences,
                        std::span<const std::vector<int32_t>> rows, int64_t tokens)
    : loss_(loss) {
  const std::vector<int64_t> batches = batches_of(sequences);
  std::vector<float> membership(batches.size() * tokens);
  for (size_t index = 0; index < sequences.size(); ++index) {
    const int64_t place = std::ranges::lower_bound(batches, sequences[index].batch) - batches.begin();
    for (const int32_t row : rows[index]) ++membership[place * tokens + row];
  }
  batches_ = to_tensor(batches, loss.picks_.device());
  membership_ = to_tensor(membership, loss.picks_.device()).view({std::ssize(batches), tokens});
}

void BalanceLoss::Part::count() {
  if (loss_.is_counted_ || std::exchange(is_counted_, true)) return;
  // A layer with no experts has picks of -1, which go to a column of their own.
  const Tensor own = loss_.own_layers_.defined() ? picks.index_select(1, loss_.own_layers_) : picks;
  const Tensor columns = own.flatten(1).to(at::kLong) + 1;
  const Tensor counts = membership_.new_zeros({picks.size(0), loss_.picks_.size(1) + 1})
                            .scatter_add_(1, columns, at::ones_like(columns, at::kFloat));
  loss_.picks_.index_add_(0, batches_, membership_.mm(counts.slice(1, 1)));
}

void BalanceLoss::Part::observe(int64_t layer, const Tensor& probabilities) {
  if (observed_.insert(layer).second)
    loss_.probabilities_.index_add_(0, batches_, membership_.mm(probabilities));
}

Tensor BalanceLoss::Part::gradient() {
  count();
  return membership_.t().mm(loss_.slopes().index_select(0, batches_) * loss_.weight_);
}

BalanceLoss::BalanceLoss(const Model& model, std::span<const Sequence> sequences, double batch_weight)
    : experts_per_token_(model.routing().per_token), weight_(model.routing().aux_loss_coef * batch_weight) {
  const std::vector<int64_t> batches = batches_of(sequences);
  batch_count_ = std::ssize(batches);
  picks_ =
      at::zeros({batches.back() + 1, model.routing().experts}, at::device(model.device()).dtype(at::kFloat));
  probabilities_ = at::zeros_like(picks_);
  if (model.stages().size() == 1) return;
  std::vector<int64_t> layers;
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    if (model.owns(layer + 1)) layers.push_back(layer);
  }
  own_layers_ = to_tensor(layers, model.device());
}

void BalanceLoss::finish_counting(const Group& ranks) {
  ranks.all_reduce_coalesced({picks_}, "counting the experts' tokens");
  probabilities_.zero_();
  is_counted_ = true;
}

Tensor BalanceLoss::mean() const {
  return (slopes() * probabilities_).sum() / batch_count_;
}

Tensor BalanceLoss::slopes() const {
  const Tensor routed = (picks_.sum(1, /*keepdim=*/true) / experts_per_token_).clamp_min(1);
  return picks_.size(1) * picks_ / routed.square();
}

}  // namespace burnish
