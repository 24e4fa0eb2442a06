#pragma once

#include <optional>
#include <vector>

#include "burnish/core/tensor.h"
#include "burnish/ops/paged_attention.h"

namespace burnish {

/// Where generation keeps a batch's keys and values. Index tensors are int64.
struct Paging {
  std::vector<ops::LayerCache> layers;
  Tensor slots;  ///< [stored]
  Tensor rows;   ///< [stored]: the token for each slot, in a batch of prompts. A shared token has several.
  std::optional<ops::PageTable> table;  ///< Present when decoding, where each row stores itself.
};

/// The tokens of one forward pass, packed with no padding, and how they attend.
struct Batch {
  Tensor tokens;        ///< [tokens] int64
  Tensor positions;     ///< [tokens] int64
  Tensor rotation;      ///< [tokens, head width], if the model uses RoPE.
  ops::Layout layout;   ///< Unused when decoding.
  Tensor output_rows;   ///< [outputs] int64: the tokens whose final state is wanted. Absent: all.
  Tensor dropout_keys;  ///< [tokens] int64. Absent: no dropout.
  Tensor tape_rows;     ///< [tokens] int64: where a tape keeps their activations, if one is used.
  std::optional<Paging> paging;

  /// How many rows leave a block. From the last layer on, those are only the outputs.
  int64_t rows_after(int64_t block, int64_t layers) const {
    return (block >= layers && output_rows.defined() ? output_rows : tokens).numel();
  }
};

}  // namespace burnish
