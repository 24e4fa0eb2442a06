#pragma once

#include <cmath>
#include <cstdint>

namespace burnish::ops {

/// The shape of attention. A `qkv` tensor is [tokens, qkv_width()]: the query heads, then the key heads, then
/// the value heads. Query head h reads key head h / (num_heads / num_kv_heads).
struct AttentionShape {
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;  ///< It must be even.
  double scale = 0;      ///< Multiplies the scores. 0 means 1 / sqrt(head_dim).

  double score_scale() const { return scale != 0 ? scale : 1 / std::sqrt(head_dim); }
  int64_t query_width() const { return num_heads * head_dim; }
  int64_t key_width() const { return num_kv_heads * head_dim; }
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }
};

/// The number of tokens in a page of the KV cache (vLLM's block size).
inline constexpr int64_t page_tokens = 16;

}  // namespace burnish::ops
