#pragma once

// A warp normalises one head at a time, in place. A barrier separates that stage from RoPE's, which divides
// the token's row among the threads differently, and which finds the row in the cache.

#include "burnish/ops/cuda/kernels/qkv.cuh"
#include "burnish/ops/cuda/kernels/reduce.cuh"

namespace burnish::ops::cuda {

/// Calls `visit` with each of this warp's query and key heads.
template <typename Visit>
__device__ __forceinline__ void for_each_normed_head(AttentionShape heads, Visit visit) {
  const int count = static_cast<int>(heads.num_heads + heads.num_kv_heads);
  for (int head = static_cast<int>(threadIdx.x) / warp_lanes; head < count; head += block_warps) visit(head);
}

/// Splits a head among a warp's lanes, and calls `visit` with the start of each of this lane's packs.
template <typename Visit>
__device__ __forceinline__ void for_each_pack_of_lane(int width, Visit visit) {
  const int first = static_cast<int>(threadIdx.x) % warp_lanes * pack_size;
#pragma unroll 1
  for (int column = first; column < width; column += warp_lanes * pack_size) visit(column);
}

/// One query or key head of one token.
template <typename T>
struct NormedHead {
  int width;
  bool is_key;
  float epsilon;
  float offset;
  Row<const T> weights;
  Row<T> in_qkv;
  int64_t unnormed_row;

  __device__ __forceinline__ NormedHead(const Rope<T>& rope, const QkNormWeights<T>& norm, int64_t token,
                                        int head)
      : width(static_cast<int>(rope.heads.head_dim)),
        is_key(head >= rope.heads.num_heads),
        epsilon(is_key ? norm.key_epsilon : norm.query_epsilon),
        offset(is_key ? norm.key_offset : norm.query_offset),
        weights{is_key ? norm.key : norm.query, width},
        in_qkv(row_of(rope.qkv, token * (rope.heads.num_heads + 2 * rope.heads.num_kv_heads) + head, width)),
        unnormed_row(token * (rope.heads.num_heads + rope.heads.num_kv_heads) + head) {}

  /// Returns the reciprocal of the root mean square from this lane's sum of squares. The whole warp must call
  /// it.
  __device__ __forceinline__ float scale_from(float squares) const {
    return rsqrtf(warp_reduce(squares, Plus()) / width + epsilon);
  }
};

template <typename T>
__device__ __forceinline__ void normalise_head(const NormedHead<T>& head, Row<T> unnormed) {
  float squares = 0;
  for_each_pack_of_lane(head.width, [&](int column) {
    const auto input = head.in_qkv.load(column);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) squares += input[i] * input[i];
  });
  const float scale = head.scale_from(squares);
  for_each_pack_of_lane(head.width, [&](int column) {
    const auto input = head.in_qkv.load(column);
    const auto weight = head.weights.load(column);
    unnormed.store(column, [&](int i) { return input[i]; });
    head.in_qkv.store(column, [&](int i) { return input[i] * scale * (weight[i] + head.offset); });
  });
}

template <typename T>
__device__ __forceinline__ void run(const QkNormRope<T>& in) {
  for_each_normed_head(in.rope.heads, [&](int index) {
    const NormedHead<T> head(in.rope, in.norm, blockIdx.x, index);
    normalise_head(head, row_of(in.unnormed, head.unnormed_row, head.width));
  });
  __syncthreads();
  rotate_and_store_token(in.rope, blockIdx.x);
}

template <typename T>
__device__ __forceinline__ void head_norm_backward(const NormedHead<T>& head, Row<const T> unnormed,
                                                   Row<float> weight_partials) {
  float squares = 0;
  float products = 0;
  for_each_pack_of_lane(head.width, [&](int column) {
    const auto input = unnormed.load(column);
    const auto gradient = head.in_qkv.load(column);
    const auto weight = head.weights.load(column);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      squares += input[i] * input[i];
      products += gradient[i] * (weight[i] + head.offset) * input[i];
    }
  });
  const float scale = head.scale_from(squares);
  const float projection = warp_reduce(products, Plus()) * scale / head.width;
  for_each_pack_of_lane(head.width, [&](int column) {
    const auto input = unnormed.load(column);
    const auto gradient = head.in_qkv.load(column);
    const auto weight = head.weights.load(column);
    const auto partial = weight_partials.load(column);
    head.in_qkv.store(column, [&](int i) {
      return scale * (gradient[i] * (weight[i] + head.offset) - input[i] * scale * projection);
    });
    weight_partials.store(column, [&](int i) { return partial[i] + gradient[i] * input[i] * scale; });
  });
}

template <typename T>
__device__ __forceinline__ void run(const QkNormRopeBackward<T>& in) {
  const int64_t warp = int64_t{blockIdx.x} * block_warps + threadIdx.x / warp_lanes;
  for (int64_t token = blockIdx.x; token < in.tokens; token += gridDim.x) {
    rotate_and_store_token(in.rope, token);
    __syncthreads();
    for_each_normed_head(in.rope.heads, [&](int index) {
      const NormedHead<T> head(in.rope, in.norm, token, index);
      head_norm_backward(head, row_of(in.unnormed, head.unnormed_row, head.width),
                         row_of(in.weight_partials, 2 * warp + (head.is_key ? 1 : 0), head.width));
    });
  }
}

}  // namespace burnish::ops::cuda
