#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/attention.h"

namespace burnish::ops {

/// Views of a `qkv` tensor with the heads first. A group is the query heads that read one key head.
struct SplitHeads {
  Tensor queries;  ///< [heads.keys, group, tokens, heads.width]
  Tensor keys;     ///< [heads.keys, 1, tokens, heads.width]
  Tensor values;   ///< [heads.keys, 1, tokens, heads.width]
};

/// A view of [tokens, heads.keys * group * width] as [heads.keys, group, tokens, width].
inline Tensor by_head(const Tensor& columns, Heads heads, int64_t width) {
  const int64_t group = columns.size(1) / (heads.keys * width);
  return columns.view({columns.size(0), heads.keys, group, width}).permute({1, 2, 0, 3});
}

inline SplitHeads split_heads(const Tensor& qkv, Heads heads) {
  const auto parts = qkv.split_with_sizes({heads.query_width(), heads.key_width(), heads.key_width()}, 1);
  return {by_head(parts[0], heads, heads.width), by_head(parts[1], heads, heads.width),
          by_head(parts[2], heads, heads.width)};
}

/// Allocates attention's outputs, with one row for each row of `qkv`.
inline AttentionOutput empty_attention_output(const Tensor& qkv, Heads heads) {
  return {qkv.new_empty({qkv.size(0), heads.query_width()}),
          qkv.new_empty({qkv.size(0), heads.queries}, at::kFloat)};
}

}  // namespace burnish::ops
