#include "burnish/model/self_attention.h"

namespace burnish {
namespace {

void write_columns(const Tensor& matrix, Range columns, const Tensor& values) {
  matrix.narrow(1, columns.first, columns.size()).copy_(values.view({-1, columns.size()}));
}

}  // namespace

SelfAttention::SelfAttention(const ModelConfig& config, int64_t layer, BlockBuilder& builder)
    : layer_(layer), heads_(config.heads), window_(config.windows[layer]) {
  if (!config.query_key_norm) return;
  const int64_t keys_start = heads_.query_width();
  const ModuleNames& names = config.names;
  head_norms_ = {{builder.norm(names.in_layer(layer, names.query_norm), heads_.width), {0, keys_start}},
                 {builder.norm(names.in_layer(layer, names.key_norm), heads_.width),
                  {keys_start, keys_start + heads_.key_width()}}};
}

Tensor SelfAttention::by_head(const Tensor& matrix, const HeadNorm& part) const {
  return matrix.narrow(1, part.columns.first, part.columns.size()).contiguous().view({-1, heads_.width});
}

ops::Attended SelfAttention::attend(const BlockContext& context, const Tensor& qkv) const {
  const Batch& batch = context.batch;
  const std::optional<Paging>& paging = batch.paging;
  if (paging && paging->table) {
    ops::rope_and_store(context.backend, qkv, heads_, batch.rotation, paging->layers[layer_], paging->slots);
    return ops::paged_attention(context.backend, qkv, heads_, paging->layers[layer_], *paging->table,
                                window_);
  }
  ops::rope_and_store(context.backend, qkv, heads_, batch.rotation);
  if (paging) {
    ops::rope_and_store(context.backend, qkv.index_select(0, paging->rows), heads_, /*rotation=*/{},
                        paging->layers[layer_], paging->slots);
  }
  return ops::attention(context.backend, qkv, heads_, batch.layout, window_);
}

void SelfAttention::forward(const BlockContext& context, Record& record) const {
  if (!head_norms_.empty()) {
    record.unnormed =
        record.qkv.narrow(1, 0, head_norms_.back().columns.end).clone(at::MemoryFormat::Contiguous);
  }
  for (const HeadNorm& part : head_norms_) {
    const Tensor heads = by_head(record.unnormed, part).to(at::kFloat);
    write_columns(record.qkv, part.columns, part.norm.forward(context, {heads}).normed);
  }
  ops::Attended attended = attend(context, record.qkv);
  record.attended = std::move(attended.output);
  record.log_sum_exp = std::move(attended.log_sum_exp);
}

Tensor SelfAttention::backward(const BlockContext& context, const Tensor& gradient,
                               const Record& record) const {
  const Batch& batch = context.batch;
  Tensor result =
      ops::attention_backward(context.backend, gradient, record.qkv, {record.attended, record.log_sum_exp},
                              heads_, batch.layout, window_);
  ops::rope_backward(context.backend, result, heads_, batch.rotation);
  for (const HeadNorm& part : head_norms_) {
    const Tensor heads = by_head(record.unnormed, part).to(at::kFloat);
    write_columns(result, part.columns, part.norm.backward(context, by_head(result, part), {}, heads));
  }
  return result;
}

}  // namespace burnish
