#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// The part of a layer between its projections: the norms of queries and keys, RoPE, the cache, and
/// attention.
class SelfAttention {
 public:
  SelfAttention(const ModelConfig& config, int64_t layer, BlockBuilder& builder);

  /// Reads the record's projected `qkv`, turns it in place, and fills `attended` and `log_sum_exp`.
  void forward(const BlockContext& context, Record& record) const;

  /// From the gradient of `attended` to that of the projected `qkv`.
  Tensor backward(const BlockContext& context, const Tensor& gradient, const Record& record) const;

 private:
  /// A norm over each head in some columns of `qkv`.
  struct HeadNorm {
    Norm norm;
    Range columns;
  };

  /// Those columns as [tokens * heads, head width].
  Tensor by_head(const Tensor& matrix, const HeadNorm& part) const;
  ops::Attended attend(const BlockContext& context, const Tensor& qkv) const;

  int64_t layer_;
  ops::Heads heads_;
  int64_t window_;
  std::vector<HeadNorm> head_norms_;
};

}  // namespace burnish
