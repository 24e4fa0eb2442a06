#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/attention.h"

namespace burnish::ops {

/// Views of a `qkv` tensor with the heads first. A group is the query heads that read one key head.
struct SplitHeads {
  Tensor queries;  ///< [heads.num_kv_heads, group, tokens, heads.head_dim]
  Tensor keys;     ///< [heads.num_kv_heads, 1, tokens, heads.head_dim]
  Tensor values;   ///< [heads.num_kv_heads, 1, tokens, heads.head_dim]
};

/// A view of [tokens, heads.num_kv_heads * group * width] as [heads.num_kv_heads, group, tokens, width].
inline Tensor by_head(const Tensor& columns, AttentionShape heads, int64_t width) {
  const int64_t group = columns.size(1) / (heads.num_kv_heads * width);
  return columns.view({columns.size(0), heads.num_kv_heads, group, width}).permute({1, 2, 0, 3});
}

inline SplitHeads split_heads(const Tensor& qkv, AttentionShape heads) {
  const auto parts = qkv.split_with_sizes({heads.query_width(), heads.key_width(), heads.key_width()}, 1);
  return {by_head(parts[0], heads, heads.head_dim), by_head(parts[1], heads, heads.head_dim),
          by_head(parts[2], heads, heads.head_dim)};
}

/// Allocates attention's outputs, with one row for each row of `qkv`.
inline AttentionOutput empty_attention_output(const Tensor& qkv, AttentionShape heads) {
  return {qkv.new_empty({qkv.size(0), heads.query_width()}),
          qkv.new_empty({qkv.size(0), heads.num_heads}, at::kFloat)};
}

}  // namespace burnish::ops
