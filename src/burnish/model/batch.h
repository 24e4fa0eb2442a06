#pragma once

#include <optional>
#include <vector>

#include "burnish/core/tensor.h"
#include "burnish/ops/paged_attention.h"

namespace burnish {

/// Where generation stores a batch's keys and values. Index tensors are int64.
struct Paging {
  std::vector<ops::LayerCache> cache;  ///< For each block.
  Tensor slots;                        ///< [stored]: each entry's position in the cache.
  Tensor rows;  ///< [stored]: in a prefill, the token for each slot. A shared token has several slots.
  std::optional<ops::PageTable> table;  ///< Present in a decode step, which stores one entry for each row.
};

/// The tokens of one forward pass, packed with no padding, and how they attend to each other.
struct Batch {
  Tensor tokens;                  ///< [tokens] int64
  Tensor positions;               ///< [tokens] int64
  std::vector<Tensor> rotations;  ///< For each of the config's RoPEs, the cosines and sines [tokens, width].
  ops::Layout layout;             ///< Unused in a decode step.
  Tensor output_rows;   ///< [outputs] int64: the tokens whose final hidden state is wanted. Absent: all.
  Tensor dropout_keys;  ///< [tokens] int64. Absent: no dropout.
  Tensor tape_rows;     ///< [tokens] int64: the tape's row for each token, if a tape is used.
  std::optional<Paging> paging;
};

}  // namespace burnish
