#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/heads.h"

namespace burnish::ops {

/// One layer's paged keys and values, each [pages, heads.num_kv_heads, page_tokens, heads.head_dim] in the
/// compute dtype. It starts uninitialised, so a slot that was never written may hold NaN.
struct LayerCache {
  Tensor keys;
  Tensor values;
  int64_t group = 0;  ///< Which of a batch's page tables indexes it. The operators do not read this.
};

inline LayerCache empty_cache(AttentionShape heads, int64_t pages, const at::TensorOptions& options) {
  const auto make = [&] {
    return at::empty({pages, heads.num_kv_heads, page_tokens, heads.head_dim}, options);
  };
  return {make(), make()};
}

/// Applies RoPE to the queries and keys of `qkv` in place, then writes the keys and values to the KV cache.
///
/// `rotation` [tokens, width] float32 holds each token's width / 2 cosines, then its sines. It turns a head's
/// first `width` elements, of which element i pairs with element i + width / 2. If it is undefined, RoPE is
/// skipped. `slots` [tokens] int64 holds page * page_tokens + offset, like vLLM's slot mapping. If it is
/// undefined, the cache is not written.
void rope_and_store(Backend backend, const Tensor& qkv, AttentionShape heads, const Tensor& rotation,
                    const LayerCache& cache = {}, const Tensor& slots = {});

/// Returns [slots, 2 * heads.key_width()]: the keys and then the values in these slots of the cache.
Tensor read_cache(const LayerCache& cache, const Tensor& slots);

/// Applies the inverse rotation to `qkv_gradient` in place, which is RoPE's backward pass.
void rope_backward(Backend backend, const Tensor& qkv_gradient, AttentionShape heads, const Tensor& rotation);

}  // namespace burnish::ops
