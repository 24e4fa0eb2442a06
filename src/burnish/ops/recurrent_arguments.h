#pragma once

// What the CPU and CUDA kernels of the causal convolution and the delta rule share. It includes neither ATen
// nor CUDA.

#include <cstdint>

namespace burnish::ops {

inline constexpr int max_conv_taps = 4;

/// The shape of the gated delta rule. A `qkv` tensor is [tokens, qkv_width()]: the query heads, as many key
/// heads, and then the value heads. Value head h reads query and key head h / (value_heads / key_heads).
struct DeltaShape {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  constexpr int64_t key_width() const { return key_heads * key_dim; }
  constexpr int64_t value_width() const { return value_heads * value_dim; }
  constexpr int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  constexpr int64_t state_size() const { return value_heads * key_dim * value_dim; }
};

inline constexpr int max_delta_dim = 128;
inline constexpr int delta_chunk_tokens = 64;
inline constexpr float l2_norm_epsilon = 1e-6F;

/// A `Segment` as the delta rule's kernels read it. Other segments are named by their index, or by -1.
struct DeltaSegment {
  int64_t start;
  int64_t length;
  int64_t prefix;
  int64_t descendants_end;  ///< Those that continue it, directly or not, have the indices up to this.
  int64_t first_chunk;      ///< Where the states that start its second and later chunks are kept.
};

/// The passes of the chunked kernel. The backward one needs `states` to have run over all the segments.
enum class DeltaPass { forward, states, backward };

/// One pass over the segments of one depth. `T` is the compute type, and each state is [value_heads, key_dim,
/// value_dim].
template <typename T>
struct DeltaChunks {
  DeltaPass pass;
  DeltaShape shape;
  const DeltaSegment* segments;  ///< All of them, by index.
  const int64_t* indices;        ///< Those of this pass.
  int64_t tasks;                 ///< Their number, times the value heads.
  const T* qkv;
  const float* log_decay;
  const float* beta;
  T* output;            ///< In the backward pass, this is its gradient.
  float* final_states;  ///< Optional, for each segment.
  float* chunk_states;

  /// [tokens, value_heads * (2 * key_dim + value_dim)]: like `qkv`, with a query and a key for each value
  /// head.
  T* qkv_gradient;
  float* log_decay_gradient;
  float* beta_gradient;
  float* initial_state_gradients;  ///< For each segment, if any has a prefix.

  float* scratch;  ///< On CUDA, `delta_scratch_floats` for each block.
};

/// For one task at a time, with room for a CPU to read a whole vector at the end.
inline constexpr int64_t delta_scratch_floats =
    int64_t{max_delta_dim} * (2 * max_delta_dim + 12 * delta_chunk_tokens + 9) +
    int64_t{7} * delta_chunk_tokens * delta_chunk_tokens;

}  // namespace burnish::ops
