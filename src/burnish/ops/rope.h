#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/heads.h"

namespace burnish::ops {

/// One layer's paged keys and values, each [pages, heads.keys, page_tokens, heads.width] in the compute
/// dtype. It starts uninitialised, so a slot that was never written may hold NaN.
struct LayerCache {
  Tensor keys;
  Tensor values;
};

/// Turns the queries and keys of `qkv` in place, then stores the keys and values.
///
/// rotation [tokens, heads.width] float32 holds each token's width / 2 cosines, then its sines; element i of
/// a head pairs with element i + width / 2. Without it nothing turns. slots [tokens] int64 holds
/// page * page_tokens + offset; without it nothing is stored.
void rope_and_store(Backend backend, const Tensor& qkv, Heads heads, const Tensor& rotation,
                    const LayerCache& cache = {}, const Tensor& slots = {});

/// Turns the gradient of the turned `qkv` back, in place.
void rope_backward(Backend backend, const Tensor& qkv_gradient, Heads heads, const Tensor& rotation);

}  // namespace burnish::ops
