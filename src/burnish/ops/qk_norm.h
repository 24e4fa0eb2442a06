#pragma once

// The norms of queries and keys, as in Qwen3, fused with RoPE and the cache write. In every back end the norm
// is a stage of its own that rounds its result into `qkv`, and the stage of rope.h follows in the same pass.

#include "burnish/ops/norm.h"
#include "burnish/ops/rope.h"

namespace burnish::ops {

/// RMSNorm of the queries and of the keys, with no bias. Weights of [heads.head_dim] normalise each head.
/// Weights of [heads.query_width()] and [heads.key_width()] normalise across all heads, as in OLMo, which is
/// not fused with RoPE.
struct QkNorm {
  Norm query;
  Norm key;
};

/// Normalises the query and key heads of `qkv` in place, and then does what `rope_and_store` does. Returns
/// the queries and keys from before the norm, [tokens, heads.query_width() + heads.key_width()].
Tensor qk_norm_rope_and_store(Backend backend, const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                              const Tensor& rotation, const LayerCache& cache = {}, const Tensor& slots = {});

/// Optional float32 buffers in the weights' shapes, into which their gradients accumulate.
struct QkNormGradients {
  Tensor query;
  Tensor key;
};

/// Propagates `qkv_gradient` back through RoPE and the norms, in place. `unnormed` is what the forward pass
/// returned.
void qk_norm_rope_backward(Backend backend, const Tensor& qkv_gradient, const Tensor& unnormed,
                           AttentionShape heads, const QkNorm& norm, const Tensor& rotation,
                           const QkNormGradients& gradients);

}  // namespace burnish::ops
