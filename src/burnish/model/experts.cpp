#include "burnish/model/experts.h"

#include <utility>

namespace burnish {
namespace {

/// A gated MLP whose output for each row is scaled by a weight. It scales the activations instead, which
/// gives the same result, so the weights' gradient needs no saved output. `Selector` is the projections' last
/// argument.
template <typename Projection, typename Selector>
struct WeightedMlp {
  /// `input_gradient` saves these for `weight_gradient`.
  struct Gradients {
    Tensor activated;
    Tensor projected;
  };

  Projection input;
  Projection output;
  ops::Activation activation;

  /// `weights` is [rows, 1] float32.
  Tensor finish(const BlockContext& context, const Tensor& projected, const Tensor& weights,
                const Selector& selector) const {
    return output.forward(context, ops::activate(context.backend, activation, projected).mul_(weights),
                          selector);
  }

  /// Returns the gradients of the input and of the weights.
  std::pair<Tensor, Tensor> input_gradient(const BlockContext& context, const Tensor& gradient,
                                           const Tensor& projected, const Tensor& weights,
                                           const Selector& selector, Gradients& saved) const {
    const Tensor unweighted = output.input_gradient(context, gradient, selector);
    const Tensor activated = unweighted * weights.to(unweighted.scalar_type());
    saved.projected = ops::activate_backward(context.backend, activation, activated, projected, activated);
    const Tensor weights_gradient = unweighted.mul_(activated).sum(1, /*keepdim=*/true, at::kFloat);
    if (output.trains(context.weights)) saved.activated = activated.mul_(weights);
    return {input.input_gradient(context, saved.projected, selector), weights_gradient};
  }

  void weight_gradient(const BlockContext& context, const Tensor& gradient, const Tensor& normed,
                       const Selector& selector, const Gradients& saved) const {
    if (output.trains(context.weights)) output.weight_gradient(context, gradient, saved.activated, selector);
    if (input.trains(context.weights)) input.weight_gradient(context, saved.projected, normed, selector);
  }
};

using RoutedExperts = WeightedMlp<GroupedLinear, ops::ExpertGroups>;
using SharedExpert = WeightedMlp<Linear, Tensor>;

struct ExpertsRecord final : Record {
  Tensor residual;          ///< The input.
  Tensor router_logits;     ///< [tokens, experts]
  Tensor picks;             ///< [tokens, experts per token] int64
  Tensor projected;         ///< [tokens, the width of all its picks] before the activation.
  Tensor shared_projected;  ///< These two only with a shared expert.
  Tensor shared_logit;      ///< [tokens, 1]

  // `input_gradient` saves these for `weight_gradient`, and releases both projections.
  ops::ExpertGroups groups;
  Tensor output_gradient;
  Tensor router_gradient;
  Tensor shared_logit_gradient;
  RoutedExperts::Gradients routed;
  SharedExpert::Gradients shared;

  Tensor& input() override { return residual; }
  std::vector<Tensor*> activations() override {
    return {&residual, &router_logits, &picks, &projected, &shared_projected, &shared_logit};
  }
};

Tensor softmax_backward(const Tensor& gradient, const Tensor& probabilities) {
  return at::_softmax_backward_data(gradient, probabilities, 1, at::kFloat);
}

class Experts final : public Block {
 public:
  Experts(const ExpertsSpec& spec, BlockBuilder& builder)
      : layer_(builder.block() - 1),
        per_token_(spec.per_token),
        renormalises_(spec.renormalises),
        norm_(builder.norm(spec.norm, spec.router.inputs)),
        router_(builder.router(spec.router)),
        routed_{builder.grouped_linear(spec.input), builder.grouped_linear(spec.output), spec.activation} {
    int64_t saved_width = router_.outputs + per_token_ * routed_.input.outputs;
    sizes_ += router_.sizes;
    sizes_ += routed_.input.sizes.repeated(per_token_);
    if (spec.shared) {
      shared_ = {builder.linear(spec.shared->input), builder.linear(spec.shared->output), spec.activation};
      shared_gate_ = builder.linear(spec.shared->gate);
      saved_width += shared_->input.outputs + 1;
      sizes_ += shared_->input.sizes;
      sizes_ += shared_gate_.sizes;
    }
    const int64_t recompute_flops = sizes_.forward_flops;
    sizes_ += routed_.output.sizes.repeated(per_token_);
    if (shared_) sizes_ += shared_->output.sizes;
    sizes_.recompute_flops = recompute_flops;
    sizes_.input_bytes = router_.inputs * float_bytes;
    sizes_.record_bytes =
        sizes_.input_bytes + per_token_ * int64_t{sizeof(int64_t)} + saved_width * builder.compute_bytes();
  }

  std::unique_ptr<Record> make_record() const override { return std::make_unique<ExpertsRecord>(); }

  void recompute(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<ExpertsRecord&>(saved);
    const Tensor& keys = context.batch.dropout_keys;
    const ops::NormOutput normed = norm_.forward(context, input);
    record.residual = normed.sum;
    record.router_logits = router_.forward(context, normed.normed, keys);
    record.picks = pick(context.batch, record.router_logits);
    record.groups = ops::group_by_expert(record.picks, router_.outputs);
    record.projected = routed_.input.forward(context, normed.normed, record.groups)
                           .view({record.picks.size(0), per_token_ * routed_.input.outputs});
    if (!shared_) return;
    record.shared_projected = shared_->input.forward(context, normed.normed, keys);
    record.shared_logit = shared_gate_.forward(context, normed.normed, keys);
  }

  Hidden forward(const BlockContext& context, const Hidden& input, Record& saved) const override {
    recompute(context, input, saved);
    const auto& record = static_cast<const ExpertsRecord&>(saved);
    if (RouterLoss* loss = context.batch.router_loss)
      loss->observe(layer_, record.router_logits.softmax(1, at::kFloat));
    const Tensor output = sum_over_picks(
        routed_.finish(context, by_pick(record.projected), by_pick(pick_weights(record)), record.groups));
    if (shared_) {
      output.add_(shared_->finish(context, record.shared_projected, shared_weight(record),
                                  context.batch.dropout_keys));
    }
    return {record.residual, output};
  }

  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    auto& record = static_cast<ExpertsRecord&>(saved);
    const Tensor& keys = context.batch.dropout_keys;
    if (!record.groups.picks.defined()) record.groups = ops::group_by_expert(record.picks, router_.outputs);
    record.output_gradient = gradient.to(context.weights.dtype());
    const Tensor weights = pick_weights(record);
    const auto [of_picks, of_weights] =
        routed_.input_gradient(context, record.output_gradient, by_pick(std::exchange(record.projected, {})),
                               by_pick(weights), record.groups, record.routed);
    record.router_gradient = router_gradient(context, record, weights, of_weights.view_as(weights));
    const Tensor total =
        sum_over_picks(of_picks).add_(router_.input_gradient(context, record.router_gradient, keys));
    if (shared_) {
      const Tensor weight = shared_weight(record);
      const auto [of_input, of_weight] =
          shared_->input_gradient(context, record.output_gradient, std::exchange(record.shared_projected, {}),
                                  weight, keys, record.shared);
      record.shared_logit_gradient = at::sigmoid_backward(of_weight, weight).to(total.scalar_type());
      total.add_(of_input).add_(shared_gate_.input_gradient(context, record.shared_logit_gradient, keys));
    }
    return norm_.backward(context, total, gradient, record.residual);
  }

  void weight_gradient(const BlockContext& context, const Record& saved) const override {
    if (sizes_.weight_gradient_flops == 0) return;
    const auto& record = static_cast<const ExpertsRecord&>(saved);
    const Tensor& keys = context.batch.dropout_keys;
    const Tensor normed = norm_.forward(context, {record.residual}).normed;
    routed_.weight_gradient(context, record.output_gradient, normed, record.groups, record.routed);
    router_.weight_gradient(context, record.router_gradient, normed, keys);
    if (!shared_) return;
    shared_->weight_gradient(context, record.output_gradient, normed, keys, record.shared);
    shared_gate_.weight_gradient(context, record.shared_logit_gradient, normed, keys);
  }

 private:
  /// Takes the batch's picks where it has them, and records the others there.
  Tensor pick(const Batch& batch, const Tensor& logits) const {
    Tensor own = std::get<1>(logits.topk(per_token_));
    if (!batch.expert_picks.defined()) return own;
    const Tensor given = batch.expert_picks.select(1, layer_);
    Tensor picks = at::where(given < 0, own, given);
    given.copy_(picks);
    return picks;
  }

  /// [tokens, experts per token] float32
  Tensor pick_weights(const ExpertsRecord& record) const {
    if (renormalises_) return record.router_logits.gather(1, record.picks).softmax(1, at::kFloat);
    return record.router_logits.softmax(1, at::kFloat).gather(1, record.picks);
  }

  static Tensor shared_weight(const ExpertsRecord& record) {
    return record.shared_logit.to(at::kFloat).sigmoid();
  }

  Tensor router_gradient(const BlockContext& context, const ExpertsRecord& record, const Tensor& weights,
                         const Tensor& weights_gradient) const {
    const Tensor probabilities = record.router_logits.softmax(1, at::kFloat);
    Tensor gradient =
        at::zeros_like(probabilities)
            .scatter_(1, record.picks,
                      renormalises_ ? softmax_backward(weights_gradient, weights) : weights_gradient);
    if (!renormalises_) gradient = softmax_backward(gradient, probabilities);
    if (RouterLoss* loss = context.batch.router_loss) {
      loss->observe(layer_, probabilities);
      gradient.add_(softmax_backward(loss->gradient(), probabilities), context.weights.loss_scale);
    }
    return gradient.to(record.router_logits.scalar_type());
  }

  Tensor by_pick(const Tensor& by_token) const {
    return by_token.view({by_token.size(0) * per_token_, by_token.size(1) / per_token_});
  }

  Tensor sum_over_picks(const Tensor& rows) const {
    return rows.view({rows.size(0) / per_token_, per_token_, rows.size(1)}).sum(1);
  }

  int64_t layer_;
  int64_t per_token_;
  bool renormalises_;
  Norm norm_;
  Linear router_;
  RoutedExperts routed_;
  std::optional<SharedExpert> shared_;
  Linear shared_gate_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ExpertsSpec& spec, BlockBuilder& builder) {
  return std::make_unique<Experts>(spec, builder);
}

}  // namespace burnish
