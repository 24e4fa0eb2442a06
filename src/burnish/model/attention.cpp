#include "burnish/model/attention.h"

namespace burnish {
namespace {

struct AttentionRecord final : Record {
  Tensor residual;     ///< The input.
  Tensor qk_unnormed;  ///< [tokens, query and key widths] before the query and key norms, if there are any.
  Tensor qkv;          ///< [tokens, qkv width] after RoPE.
  Tensor attended;     ///< [tokens, query width]
  Tensor log_sum_exp;  ///< [tokens, query heads] float32

  // `input_gradient` saves these for `weight_gradient`.
  Tensor qkv_gradient;
  Tensor output_gradient;

  Tensor& input() override { return residual; }
  std::vector<Tensor*> activations() override {
    return {&residual, &qk_unnormed, &qkv, &attended, &log_sum_exp};
  }
};

/// Normalises each head in some columns of `qkv`.
struct HeadNorm {
  Norm norm;
  Range columns;
  int64_t head_width = 0;

  /// Those columns as [tokens * heads, head width].
  Tensor read(const Tensor& matrix) const {
    return matrix.narrow(1, columns.first, columns.size()).contiguous().view({-1, head_width});
  }

  void write(const Tensor& matrix, const Tensor& heads) const {
    matrix.narrow(1, columns.first, columns.size()).copy_(heads.view({-1, columns.size()}));
  }
};

class Attention final : public Block {
 public:
  Attention(const AttentionSpec& spec, BlockBuilder& builder)
      : block_(builder.block()),
        rows_(builder.rows()),
        heads_(spec.heads),
        rope_(spec.rope),
        window_(spec.sliding_window) {
    const auto add_head_norm = [&](const NormSpec& norm, int64_t first, int64_t width) {
      head_norms_.push_back({builder.norm(norm, heads_.head_dim), {first, first + width}, heads_.head_dim});
    };
    if (spec.query_norm) add_head_norm(*spec.query_norm, 0, heads_.query_width());
    if (spec.key_norm) add_head_norm(*spec.key_norm, heads_.query_width(), heads_.key_width());
    norm_ = builder.norm(spec.norm, spec.qkv.inputs);
    qkv_ = builder.linear(spec.qkv);
    output_ = builder.linear(spec.output);

    sizes_.input_bytes = spec.qkv.inputs * float_bytes;
    sizes_.record_bytes =
        sizes_.input_bytes + heads_.num_heads * float_bytes +
        (normed_width() + heads_.qkv_width() + heads_.query_width()) * builder.compute_bytes();
    sizes_.cache_bytes = 2 * heads_.key_width() * builder.compute_bytes();
    sizes_ += qkv_.sizes;
    sizes_ += output_.sizes;
  }

  std::unique_ptr<Record> make_record() const override { return std::make_unique<AttentionRecord>(); }

  ops::LayerCache make_cache(const Weights& weights, int64_t pages) const override {
    const auto make = [&] {
      return at::empty({pages, heads_.num_kv_heads, ops::page_tokens, heads_.head_dim},
                       at::device(weights.device()).dtype(weights.dtype()));
    };
    return {make(), make()};
  }

  Hidden forward(const BlockContext& context, const Hidden& input, Record& saved) const override {
    auto& record = static_cast<AttentionRecord&>(saved);
    const Batch& batch = context.batch;
    const ops::NormOutput normed = norm_.forward(context, input);
    record.residual = normed.sum;
    record.qkv = qkv_.forward(context, normed.normed, batch.dropout_keys);
    if (!head_norms_.empty())
      record.qk_unnormed = record.qkv.narrow(1, 0, normed_width()).clone(at::MemoryFormat::Contiguous);
    for (const HeadNorm& part : head_norms_) {
      part.write(record.qkv,
                 part.norm.forward(context, {part.read(record.qk_unnormed).to(at::kFloat)}).normed);
    }
    ops::AttentionOutput attended = attend(context, record.qkv);
    record.attended = std::move(attended.output);
    record.log_sum_exp = std::move(attended.log_sum_exp);
    const Tensor output = output_.forward(context, rows_.forward(batch, record.attended),
                                          rows_.forward(batch, batch.dropout_keys));
    return {rows_.forward(batch, record.residual), output};
  }

  Tensor input_gradient(const BlockContext& context, const Tensor& gradient, Record& saved) const override {
    auto& record = static_cast<AttentionRecord&>(saved);
    const Batch& batch = context.batch;
    record.output_gradient = gradient.to(context.weights.dtype());
    const Tensor attended_gradient = rows_.backward(
        batch,
        output_.input_gradient(context, record.output_gradient, rows_.forward(batch, batch.dropout_keys)));
    record.qkv_gradient =
        ops::attention_backward(context.backend, attended_gradient, record.qkv,
                                {record.attended, record.log_sum_exp}, heads_, batch.layout, window_);
    ops::rope_backward(context.backend, record.qkv_gradient, heads_, rotation(batch));
    for (const HeadNorm& part : head_norms_) {
      const Tensor unnormed = part.read(record.qk_unnormed).to(at::kFloat);
      part.write(record.qkv_gradient,
                 part.norm.backward(context, part.read(record.qkv_gradient), {}, unnormed));
    }
    return norm_.backward(context, qkv_.input_gradient(context, record.qkv_gradient, batch.dropout_keys),
                          rows_.backward(batch, gradient), record.residual);
  }

  void weight_gradient(const BlockContext& context, const Record& saved) const override {
    const auto& record = static_cast<const AttentionRecord&>(saved);
    const Batch& batch = context.batch;
    if (output_.trains(context.weights)) {
      output_.weight_gradient(context, record.output_gradient, rows_.forward(batch, record.attended),
                              rows_.forward(batch, batch.dropout_keys));
    }
    // The norm is cheap, so its output is recomputed instead of saved.
    if (qkv_.trains(context.weights)) {
      qkv_.weight_gradient(context, record.qkv_gradient, norm_.forward(context, {record.residual}).normed,
                           batch.dropout_keys);
    }
  }

 private:
  int64_t normed_width() const { return head_norms_.empty() ? 0 : head_norms_.back().columns.end; }
  Tensor rotation(const Batch& batch) const { return rope_ ? batch.rotations[*rope_] : Tensor(); }

  /// Applies RoPE to `qkv` in place, stores the keys and values if there is a cache, and attends.
  ops::AttentionOutput attend(const BlockContext& context, const Tensor& qkv) const {
    const Batch& batch = context.batch;
    const std::optional<Paging>& paging = batch.paging;
    if (paging && paging->table) {
      ops::rope_and_store(context.backend, qkv, heads_, rotation(batch), paging->cache[block_],
                          paging->slots);
      return ops::paged_attention(context.backend, qkv, heads_, paging->cache[block_], *paging->table,
                                  window_);
    }
    ops::rope_and_store(context.backend, qkv, heads_, rotation(batch));
    if (paging) {
      ops::rope_and_store(context.backend, qkv.index_select(0, paging->rows), heads_, /*rotation=*/{},
                          paging->cache[block_], paging->slots);
    }
    return ops::attention(context.backend, qkv, heads_, batch.layout, window_);
  }

  int64_t block_;
  RowSelection rows_;
  ops::AttentionShape heads_;
  std::optional<size_t> rope_;
  int64_t window_;
  std::vector<HeadNorm> head_norms_;
  Norm norm_;
  Linear qkv_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const AttentionSpec& spec, BlockBuilder& builder) {
  return std::make_unique<Attention>(spec, builder);
}

}  // namespace burnish
