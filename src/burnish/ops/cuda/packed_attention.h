#pragma once

// LibTorch's attention over sequences that lie end to end: flash attention for bfloat16, and the
// memory-efficient kernel for float32, behind one interface.

#include "burnish/ops/attention.h"

namespace burnish::ops::cuda {

/// How rows divide into sequences.
struct Extents {
  Tensor starts;  ///< [sequences + 1] int32.
  int64_t longest = 0;
};

/// Each is [rows, heads, width], with a width that is a multiple of 8. Keys and values may have fewer heads.
struct Qkv {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

/// Causal attention in which a sequence's queries belong to the last of its keys.
struct PackedAttention {
  Qkv qkv;
  Extents queries;
  Extents keys;
  int64_t window = 0;
  double scale = 1;
};

/// Here an output, like its gradient, has the shape of the queries.
Attended attend_packed(const PackedAttention& packed);

/// In float32 with a window, every sequence must have as many queries as keys: LibTorch's backward kernel
/// places the window as if it had, and otherwise gives wrong gradients.
Qkv differentiate_packed(const PackedAttention& packed, const Attended& attended,
                         const Tensor& output_gradient);

}  // namespace burnish::ops::cuda
