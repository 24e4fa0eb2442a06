#pragma once

#include <memory>
#include <vector>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/heads.h"

namespace burnish::ops {

/// One or more consecutive tokens in a packed batch. They attend to the segment's earlier tokens and to all
/// of its prefix, which may have a prefix of its own. Segments cover the batch in depth-first order, so the
/// segments that continue a prefix come directly after it.
struct Segment {
  int64_t start = 0;
  int64_t length = 0;
  int64_t prefix = -1;  ///< Index of the segment that this one continues, or -1.
  /// The position of the first token. It is the total length of the prefixes or, in a segment with none, the
  /// number of earlier tokens that are in a cache.
  int64_t position = 0;

  int64_t cached() const { return prefix < 0 ? position : 0; }
};

/// Index tensors, such as cu_seqlens, that a back end computes once from the segments and uses in every
/// layer.
struct LayoutIndex;

/// The segments of a packed batch.
struct Layout {
  std::vector<Segment> segments;
  std::shared_ptr<const LayoutIndex> index;
};

Layout make_layout(Backend backend, std::vector<Segment> segments, at::Device device);

struct AttentionOutput {
  Tensor output;       ///< [tokens, heads.query_width()] in the compute dtype.
  Tensor log_sum_exp;  ///< [tokens, heads.num_heads] float32, of the scaled scores.
};

/// Causal attention, with scores scaled by heads.score_scale(). With `window` > 0, a token at position p
/// sees only positions above p - window. The fused back ends need memory linear in the tokens. `past`
/// [cached tokens, 2 * heads.key_width()] has the keys and values that precede each segment in turn.
AttentionOutput attention(Backend backend, const Tensor& qkv, AttentionShape heads, const Layout& layout,
                          int64_t window, const Tensor& past = {});

/// For each segment, the row of `past` at which its cached tokens start. The total comes last.
std::vector<int64_t> past_starts(const std::vector<Segment>& segments);

/// Returns the gradient with respect to `qkv`. `attended` may come from `attention` or, row by row, from
/// `paged_attention`.
Tensor attention_backward(Backend backend, const Tensor& output_gradient, const Tensor& qkv,
                          const AttentionOutput& attended, AttentionShape heads, const Layout& layout,
                          int64_t window);

}  // namespace burnish::ops
