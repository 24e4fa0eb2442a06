#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// Applies dropout to `input` [tokens, width] (compute dtype), and returns a new tensor. `keys` [tokens]
/// int64 holds each token's random key, and `site` identifies the dropout layer. An element is zeroed where
/// random_bits(derive_key(key, site), column) < probability * 2^32, and is otherwise divided by 1 -
/// probability. The mask depends on nothing else, so the same call on a gradient is the backward pass.
Tensor dropout(Backend backend, const Tensor& input, const Tensor& keys, int64_t site, float probability);

}  // namespace burnish::ops
