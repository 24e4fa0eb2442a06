#pragma once

// One interface to LibTorch's variable-length attention: flash attention for 16 bits, and the
// memory-efficient kernel for float32 or for a GPU before Ampere.

#include "burnish/ops/attention.h"

namespace burnish::ops::cuda {

/// The sequence boundaries in a packed tensor, which flash attention calls cu_seqlens and max_seqlen.
struct SequenceBounds {
  Tensor starts;  ///< [sequences + 1] int32.
  int64_t longest = 0;
};

/// Each is [rows, heads, width], with a width that is a multiple of 8. Keys and values may have fewer heads.
struct Qkv {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

/// Causal attention with a bottom-right aligned mask: a sequence's queries correspond to its last keys.
struct PackedAttention {
  Qkv qkv;
  SequenceBounds queries;
  SequenceBounds keys;
  int64_t window = 0;
  double scale = 1;
};

bool uses_flash_attention(const Tensor& queries);

/// The output and its gradient have the same shape as the queries.
AttentionOutput packed_attention_forward(const PackedAttention& packed);

/// In float32 with a sliding window, every sequence must have as many queries as keys. LibTorch's backward
/// kernel assumes this when it places the window, and otherwise gives wrong gradients.
Qkv packed_attention_backward(const PackedAttention& packed, const AttentionOutput& attended,
                              const Tensor& output_gradient);

}  // namespace burnish::ops::cuda
