#include "burnish/model/attention.h"

#include "burnish/core/error.h"
#include "burnish/ops/qk_norm.h"

namespace burnish {
namespace {

struct AttentionRecord final : Record {
  Tensor residual;     ///< The input.
  Tensor qk_unnormed;  ///< [tokens, query and key widths] before the query and key norms, if there are any.
  Tensor qkv;          ///< [tokens, qkv width] after RoPE.
  Tensor attended;     ///< [tokens, query width]
  Tensor log_sum_exp;  ///< [tokens, query heads] float32
  Tensor unnormed_output;  ///< [tokens, hidden] if the output has a norm.
  Tensor gate;             ///< [tokens, query width] after its sigmoid, if there is one.

  // `input_gradient` saves these for `weight_gradient`, and releases `qk_unnormed` and `qkv`.
  Tensor qkv_gradient;
  Tensor output_gradient;

  Tensor& input() override { return residual; }
  std::vector<Tensor*> activations() override {
    return {&residual, &qk_unnormed, &qkv, &attended, &log_sum_exp, &unnormed_output, &gate};
  }

  Tensor gated() const { return gate.defined() ? attended * gate : attended; }
};

/// RMSNorm of the queries and of the keys.
struct QkNorm {
  Norm query;
  Norm key;

  ops::QkNorm fetch(const BlockContext& context) const { return {query.fetch(context), key.fetch(context)}; }

  ops::QkNormGradients gradients(const Weights& weights) const {
    return {weights.gradient(query.weight), weights.gradient(key.weight)};
  }
};

class Attention final : public Block {
 public:
  Attention(const AttentionSpec& spec, BlockBuilder& builder)
      : block_(builder.block()),
        rows_(builder.rows()),
        heads_(spec.heads),
        rope_(spec.rope),
        window_(spec.sliding_window),
        has_gate_(spec.has_gate) {
    require(spec.query_norm.has_value() == spec.key_norm.has_value(),
            "Attention must normalise both its queries and its keys, or neither.");
    if (spec.query_norm && spec.key_norm) {
      qk_norm_ = QkNorm{
          builder.norm(spec.query_norm, spec.norms_span_heads ? heads_.query_width() : heads_.head_dim),
          builder.norm(spec.key_norm, spec.norms_span_heads ? heads_.key_width() : heads_.head_dim)};
    }
    norm_ = builder.norm(spec.norm, spec.qkv.inputs);
    qkv_ = builder.linear(spec.qkv);
    output_ = builder.linear(spec.output);
    branch_ = builder.branch(spec.branch);

    sizes_.input_bytes = spec.qkv.inputs * float_bytes;
    sizes_.record_bytes = sizes_.input_bytes + heads_.num_heads * float_bytes +
                          builder.record_bytes(branch_) +
                          (normed_width() + qkv_.outputs + heads_.query_width()) * builder.compute_bytes();
    sizes_.cache_bytes = 2 * heads_.key_width() * builder.compute_bytes();
    sizes_.cache_window = window_;
    sizes_.cache_shape = {heads_.num_kv_heads, heads_.head_dim};
    sizes_ += qkv_.sizes;
    sizes_ += output_.sizes;
  }

  std::unique_ptr<Record> make_record() const override { return std::make_unique<AttentionRecord>(); }

  ops::LayerCache make_cache(const Weights& weights, int64_t pages) const override {
    return ops::empty_cache(heads_, pages, at::device(weights.device()).dtype(weights.dtype()));
  }

  Hidden forward(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<AttentionRecord&>(saved);
    const Batch& batch = context.batch;
    const ops::NormOutput normed = norm_.forward(context, input);
    record.residual = normed.sum;
    record.qkv = qkv_.forward(context, normed.normed, batch.dropout_keys);
    if (has_gate_) take_out_gate(record);
    ops::AttentionOutput attended = attend(context, record);
    record.attended = std::move(attended.output);
    record.log_sum_exp = std::move(attended.log_sum_exp);
    const Tensor output = output_.forward(context, rows_.forward(batch, record.gated()),
                                          rows_.forward(batch, batch.dropout_keys));
    return {rows_.forward(batch, record.residual), branch_.forward(context, output, record.unnormed_output)};
  }

  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    auto& record = static_cast<AttentionRecord&>(saved);
    const Batch& batch = context.batch;
    record.output_gradient = branch_.backward(context, gradient, record.unnormed_output);
    const Tensor attended_gradient = rows_.backward(
        batch,
        output_.input_gradient(context, record.output_gradient, rows_.forward(batch, batch.dropout_keys)));
    const Tensor gate_gradient =
        has_gate_ ? at::sigmoid_backward(attended_gradient * record.attended, record.gate) : Tensor();
    if (has_gate_) attended_gradient.mul_(record.gate);
    record.qkv_gradient =
        ops::attention_backward(context.backend, attended_gradient, record.qkv,
                                {record.attended, record.log_sum_exp}, heads_, batch.layout, window_);
    scale_queries(batch, record.qkv_gradient);
    if (qk_norm_) {
      ops::qk_norm_rope_backward(context.backend, record.qkv_gradient, record.qk_unnormed, heads_,
                                 qk_norm_->fetch(context), rotation(batch),
                                 qk_norm_->gradients(context.weights));
    } else {
      ops::rope_backward(context.backend, record.qkv_gradient, heads_, rotation(batch));
    }
    if (has_gate_) record.qkv_gradient = with_gate(record.qkv_gradient, gate_gradient);
    record.qkv.reset();
    record.qk_unnormed.reset();
    return norm_.backward(context, qkv_.input_gradient(context, record.qkv_gradient, batch.dropout_keys),
                          rows_.backward(batch, gradient), record.residual);
  }

  void weight_gradient(const BlockContext& context, const Record& saved) const override {
    const auto& record = static_cast<const AttentionRecord&>(saved);
    const Batch& batch = context.batch;
    if (output_.trains(context.weights)) {
      output_.weight_gradient(context, record.output_gradient, rows_.forward(batch, record.gated()),
                              rows_.forward(batch, batch.dropout_keys));
    }
    // The norm is cheap, so its output is recomputed instead of saved.
    if (qkv_.trains(context.weights)) {
      qkv_.weight_gradient(context, record.qkv_gradient, norm_.forward(context, {record.residual}).normed,
                           batch.dropout_keys);
    }
  }

 private:
  int64_t normed_width() const { return qk_norm_ ? heads_.query_width() + heads_.key_width() : 0; }
  Tensor rotation(const Batch& batch) const {
    return rope_ ? batch.rotations[*rope_].cosines_and_sines : Tensor();
  }

  /// The queries and the gates, as views of a tensor with the projection's layout.
  std::vector<Tensor> queries_and_gates(const Tensor& projected) const {
    return projected.narrow(1, 0, 2 * heads_.query_width())
        .unflatten(1, {heads_.num_heads, 2, heads_.head_dim})
        .unbind(2);
  }

  void take_out_gate(AttentionRecord& record) const {
    const std::vector<Tensor> parts = queries_and_gates(record.qkv);
    record.gate = parts[1].sigmoid().flatten(1).contiguous();
    record.qkv = at::cat({parts[0].flatten(1), record.qkv.slice(1, 2 * heads_.query_width())}, 1);
  }

  /// The reverse, for the gradients.
  Tensor with_gate(const Tensor& qkv, const Tensor& gate) const {
    Tensor projected = qkv.new_empty({qkv.size(0), qkv_.outputs});
    const std::vector<Tensor> parts = queries_and_gates(projected);
    parts[0].copy_(qkv.narrow(1, 0, heads_.query_width()).view_as(parts[0]));
    parts[1].copy_(gate.view_as(parts[1]));
    projected.slice(1, 2 * heads_.query_width()).copy_(qkv.slice(1, heads_.query_width()));
    return projected;
  }

  /// In place. The backward pass is the same.
  void scale_queries(const Batch& batch, const Tensor& qkv) const {
    const Tensor scale = rope_ ? batch.rotations[*rope_].query_scale : Tensor();
    if (scale.defined()) qkv.narrow(1, 0, heads_.query_width()).mul_(scale);
  }

  /// Applies any query and key norms and RoPE to the record's `qkv` in place, and writes to the cache if
  /// there are `slots`.
  void norm_rope_and_store(const BlockContext& context, AttentionRecord& record,
                           const ops::LayerCache& cache = {}, const Tensor& slots = {}) const {
    if (qk_norm_) {
      record.qk_unnormed =
          ops::qk_norm_rope_and_store(context.backend, record.qkv, heads_, qk_norm_->fetch(context),
                                      rotation(context.batch), cache, slots);
    } else {
      ops::rope_and_store(context.backend, record.qkv, heads_, rotation(context.batch), cache, slots);
    }
    scale_queries(context.batch, record.qkv);
  }

  /// Finishes the record's `qkv`, stores the keys and values if there is a cache, and attends.
  ops::AttentionOutput attend(const BlockContext& context, AttentionRecord& record) const {
    const Batch& batch = context.batch;
    const Tensor& qkv = record.qkv;
    const LayerPaging paging = batch.paging ? batch.paging->of(block_) : LayerPaging();
    if (paging.table) {
      norm_rope_and_store(context, record, paging.cache, paging.slots);
      return ops::paged_attention(context.backend, qkv, heads_, paging.cache, *paging.table, window_);
    }
    norm_rope_and_store(context, record);
    const Tensor past = paging.past();
    if (batch.paging) {
      ops::rope_and_store(context.backend, qkv.index_select(0, batch.paging->rows), heads_, /*rotation=*/{},
                          paging.cache, paging.slots);
    }
    return ops::attention(context.backend, qkv, heads_, batch.layout, window_, past);
  }

  int64_t block_;
  RowSelection rows_;
  ops::AttentionShape heads_;
  std::optional<size_t> rope_;
  int64_t window_;
  bool has_gate_;
  std::optional<QkNorm> qk_norm_;
  Norm norm_;
  Linear qkv_;
  Linear output_;
  BranchOutput branch_;
};

}  // namespace

std::unique_ptr<Block> make_block(const AttentionSpec& spec, BlockBuilder& builder) {
  return std::make_unique<Attention>(spec, builder);
}

}  // namespace burnish
