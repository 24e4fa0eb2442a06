#pragma once

#include "burnish/ops/attention.h"
#include "burnish/ops/rope.h"

namespace burnish::ops {

/// Locates each decoding sequence's keys and values in the KV cache, like vLLM's block table. All three
/// tensors are int64.
///
/// A row of `pages` lists the prompt's pages, which the samples of a group share, and then the sequence's own
/// pages. Its own tokens start on a new page. So position p is entry p of the listed pages if p <
/// prompt_length, and entry p - prompt_length + round_up(prompt_length, page_tokens) otherwise. Unused
/// elements of a row must hold a valid page number. Rows that share a prompt are adjacent.
struct PageTable {
  Tensor pages;           ///< [sequences, max pages]
  Tensor prompt_lengths;  ///< [sequences]
  /// [sequences]: the position of the token being decoded, whose key and value are already in the cache.
  Tensor positions;
};

/// Computes attention for one new token per sequence. It reads only the queries of `qkv` [sequences,
/// heads.qkv_width()].
AttentionOutput paged_attention(Backend backend, const Tensor& qkv, AttentionShape heads,
                                const LayerCache& cache, const PageTable& table, int64_t window);

}  // namespace burnish::ops
