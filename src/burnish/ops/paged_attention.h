#pragma once

#include "burnish/ops/attention.h"
#include "burnish/ops/rope.h"

namespace burnish::ops {

/// Where each decoding sequence's keys lie. All three are int64.
///
/// A row of `pages` lists the pages of the prompt, which the samples of a group share, then the sequence's
/// own. Its own tokens start on a fresh page, so position p is entry p of the listed pages if
/// p < prompt_length, and entry p - prompt_length + round_up(prompt_length, page_tokens) otherwise. Unused
/// entries name a valid page. Rows that share a prompt are adjacent.
struct PageTable {
  Tensor pages;           ///< [sequences, most pages]
  Tensor prompt_lengths;  ///< [sequences]
  Tensor positions;  ///< [sequences]: of the token being decoded, whose key and value are already stored.
};

/// `attention` for one new token a sequence. Only the queries of qkv [sequences, heads.qkv_width()] are read.
Attended paged_attention(Backend backend, const Tensor& qkv, Heads heads, const LayerCache& cache,
                         const PageTable& table, int64_t window);

}  // namespace burnish::ops
