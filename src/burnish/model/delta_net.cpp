#include "burnish/model/delta_net.h"

#include <utility>

#include "burnish/ops/rows.h"

namespace burnish {
namespace {

/// The backward pass recomputes the convolution and the states.
struct DeltaNetRecord final : Record {
  Tensor residual;   ///< The input.
  Tensor projected;  ///< [tokens, the input projection's width]
  Tensor mixed;      ///< [tokens, value width]: the delta rule's output.

  // `input_gradient` saves these for `weight_gradient`, and releases `projected` and `mixed`.
  Tensor gated;  ///< Absent if nothing of the output projection trains.
  Tensor projected_gradient;
  Tensor output_gradient;

  Tensor& input() override { return residual; }
  std::vector<Tensor*> activations() override { return {&residual, &projected, &mixed}; }
};

/// Views of the input projection's parts, or of their gradients.
struct Projected {
  Tensor qkv;
  Tensor gate;
  Tensor beta;
  Tensor step;  ///< With its bias and after softplus, this scales the rate of decay.
};

class DeltaNet final : public Block {
 public:
  DeltaNet(const DeltaNetSpec& spec, BlockBuilder& builder)
      : block_(builder.block()),
        rows_(builder.rows()),
        shape_(spec.shape),
        taps_(spec.taps),
        norm_(builder.norm(spec.norm, spec.input.inputs)),
        input_(builder.linear(spec.input)),
        conv_(builder.tensor(spec.conv, Role::matrix, {shape_.qkv_width(), 1, taps_})),
        log_rate_(builder.tensor(spec.log_rate, Role::matrix, {shape_.value_heads})),
        step_bias_(builder.tensor(spec.step_bias, Role::bias, {shape_.value_heads})),
        head_norm_(builder.norm(spec.head_norm, shape_.value_dim)),
        output_(builder.linear(spec.output)) {
    sizes_.input_bytes = input_.inputs * float_bytes;
    sizes_.record_bytes =
        sizes_.input_bytes + (input_.outputs + shape_.value_width()) * builder.compute_bytes();
    sizes_.state_bytes =
        shape_.state_size() * float_bytes + taps_ * shape_.qkv_width() * builder.compute_bytes();
    sizes_ += input_.sizes;
    sizes_ += output_.sizes;
  }

  std::unique_ptr<Record> make_record() const override { return std::make_unique<DeltaNetRecord>(); }

  RecurrentCache make_states(const Weights& weights, int64_t slots) const override {
    const auto options = at::device(weights.device());
    return {at::zeros({slots, taps_, shape_.qkv_width()}, options.dtype(weights.dtype())),
            at::zeros({slots, shape_.state_size()}, options.dtype(at::kFloat))};
  }

  Hidden forward(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<DeltaNetRecord&>(saved);
    const Batch& batch = context.batch;
    const ops::NormOutput normed = norm_.forward(context, input);
    record.residual = normed.sum;
    record.projected = input_.forward(context, normed.normed, batch.dropout_keys);
    record.mixed = mix(context, record.projected);
    const Tensor gated =
        at::silu(split(record.projected).gate).mul_(norm_heads(context, heads_of(record.mixed)));
    return {rows_.forward(batch, record.residual),
            output_.forward(context, rows_.forward(batch, gated), rows_.forward(batch, batch.dropout_keys))};
  }

  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    auto& record = static_cast<DeltaNetRecord&>(saved);
    const Batch& batch = context.batch;
    record.output_gradient = gradient.to(context.weights.dtype());
    record.projected_gradient = at::empty_like(record.projected);
    const Tensor gated_gradient = rows_.backward(
        batch,
        output_.input_gradient(context, record.output_gradient, rows_.forward(batch, batch.dropout_keys)));
    mix_backward(context, gate_backward(context, gated_gradient, record), record);
    record.projected.reset();
    return norm_.backward(context,
                          input_.input_gradient(context, record.projected_gradient, batch.dropout_keys),
                          rows_.backward(batch, gradient), record.residual);
  }

  void weight_gradient(const BlockContext& context, const Record& saved) const override {
    const auto& record = static_cast<const DeltaNetRecord&>(saved);
    const Batch& batch = context.batch;
    if (output_.trains(context.weights)) {
      output_.weight_gradient(context, record.output_gradient, rows_.forward(batch, record.gated),
                              rows_.forward(batch, batch.dropout_keys));
    }
    if (input_.trains(context.weights)) {
      input_.weight_gradient(context, record.projected_gradient,
                             norm_.forward(context, {record.residual}).normed, batch.dropout_keys);
    }
  }

 private:
  Projected split(const Tensor& projected) const {
    const auto parts = projected.split_with_sizes(
        {shape_.qkv_width(), shape_.value_width(), shape_.value_heads, shape_.value_heads}, 1);
    return {parts[0], parts[1], parts[2], parts[3]};
  }

  /// [tokens * value heads, value_dim] float32
  Tensor heads_of(const Tensor& mixed) const { return mixed.view({-1, shape_.value_dim}).to(at::kFloat); }

  Tensor norm_heads(const BlockContext& context, const Tensor& heads) const {
    return head_norm_.forward(context, {heads}).normed.view({-1, shape_.value_width()});
  }

  Tensor biased_step(const BlockContext& context, const Projected& parts) const {
    return parts.step.to(at::kFloat) + context.weights.compute(step_bias_);
  }

  Tensor negated_rate(const BlockContext& context) const {
    return context.weights.compute(log_rate_).to(at::kFloat).exp().neg_();
  }

  /// The convolution reads `sources` from `conv_input`.
  ops::DeltaInputs delta_inputs(const BlockContext& context, const Projected& parts, const Tensor& conv_input,
                                const Tensor& sources) const {
    return {ops::causal_conv(context.backend, conv_input, context.weights.compute(conv_), sources),
            at::softplus(biased_step(context, parts)).mul_(negated_rate(context)).contiguous(),
            parts.beta.to(at::kFloat).sigmoid().contiguous()};
  }

  /// Runs the convolution and the delta rule, and updates the cache if there is one.
  Tensor mix(const BlockContext& context, const Tensor& projected) const {
    const Batch& batch = context.batch;
    const Projected parts = split(projected);
    if (!batch.paging) {
      const ops::DeltaInputs inputs = delta_inputs(context, parts, projected, batch.conv.sources);
      return ops::delta_rule(context.backend, inputs, shape_, batch.delta, /*returns_states=*/false).output;
    }
    const StateSlots& slots = batch.paging->state_slots;
    const RecurrentCache& cache = batch.paging->states.at(block_);
    const Tensor recent = cache.conv_inputs.flatten(0, 1);
    if (batch.paging->table) {
      ops::store_rows(recent.unsqueeze(0), slots.conv_slots, {parts.qkv.contiguous()});
      return ops::delta_rule_step(context.backend, delta_inputs(context, parts, recent, batch.conv.sources),
                                  shape_, cache.states, slots.slots);
    }
    const bool continues = batch.paging->past_slots.defined();
    const ops::DeltaInputs inputs = delta_inputs(
        context, parts, continues ? at::cat({parts.qkv, recent}) : projected, batch.conv.sources);
    const ops::DeltaOutput result =
        ops::delta_rule(context.backend, inputs, shape_, batch.delta, /*returns_states=*/true,
                        continues ? cache.states.index_select(0, slots.slots) : Tensor());
    ops::store_rows(recent.unsqueeze(0), slots.conv_slots, {parts.qkv.index_select(0, slots.conv_rows)});
    ops::store_rows(cache.states.unsqueeze(0), slots.slots,
                    {result.final_states.index_select(0, slots.segments)});
    return result.output;
  }

  /// Writes the gate's part of the projection's gradient, and returns the gradient of the delta rule's
  /// output.
  Tensor gate_backward(const BlockContext& context, const Tensor& gradient, DeltaNetRecord& record) const {
    const Tensor gate = split(record.projected).gate;
    const Tensor heads = heads_of(std::exchange(record.mixed, {}));
    const Tensor normed = norm_heads(context, heads);
    const Tensor activated = at::silu(gate);
    split(record.projected_gradient).gate.copy_(at::silu_backward(gradient * normed, gate));
    if (output_.trains(context.weights)) record.gated = normed.mul_(activated);
    return head_norm_.backward(context, gradient.mul_(activated).view_as(heads), {}, heads)
        .view_as(gradient)
        .to(gradient.scalar_type());
  }

  /// Writes the rest of the projection's gradient, and adds those of the small weights.
  void mix_backward(const BlockContext& context, const Tensor& gradient, const DeltaNetRecord& record) const {
    const Batch& batch = context.batch;
    const Weights& weights = context.weights;
    const Projected parts = split(record.projected);
    const ops::DeltaInputs inputs = delta_inputs(context, parts, record.projected, batch.conv.sources);
    const ops::DeltaInputs gradients =
        ops::delta_rule_backward(context.backend, gradient, inputs, shape_, batch.delta);
    ops::causal_conv_backward(context.backend, gradients.qkv, record.projected, weights.compute(conv_),
                              batch.conv, record.projected_gradient, weights.gradient(conv_));
    const Tensor step_gradient =
        biased_step(context, parts).sigmoid_().mul_(negated_rate(context)).mul_(gradients.log_decay);
    const Projected out = split(record.projected_gradient);
    out.beta.copy_(at::sigmoid_backward(gradients.beta, inputs.beta));
    out.step.copy_(step_gradient);
    if (const Tensor sum = weights.gradient(step_bias_); sum.defined()) sum.add_(step_gradient.sum(0));
    if (const Tensor sum = weights.gradient(log_rate_); sum.defined())
      sum.add_((gradients.log_decay * inputs.log_decay).sum(0));
  }

  int64_t block_;
  RowSelection rows_;
  ops::DeltaShape shape_;
  int64_t taps_;
  Norm norm_;
  Linear input_;
  Handle conv_;
  Handle log_rate_;  ///< [1, value heads]
  Handle step_bias_;
  Norm head_norm_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const DeltaNetSpec& spec, BlockBuilder& builder) {
  return std::make_unique<DeltaNet>(spec, builder);
}

}  // namespace burnish
