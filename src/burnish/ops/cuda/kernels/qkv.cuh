#pragma once

// The kernels that run before and after attention, on one token's row of `qkv` or of its gradient.

#include "burnish/ops/cuda/kernels/row.cuh"

namespace burnish::ops::cuda {

/// Handles one pack from each half of a part of a head: either the part that RoPE turns, or the rest.
/// `head` indexes all the heads of `qkv`.
template <typename T>
__device__ __forceinline__ void rotate_and_store(const Rope<T>& in, int64_t token, int head, bool is_rotary,
                                                 int column) {
  const AttentionShape heads = in.heads;
  const int64_t start = is_rotary ? 0 : in.rotation_width;
  const int64_t half = (is_rotary ? in.rotation_width : heads.head_dim - start) / 2;
  const bool is_value = head >= heads.num_heads + heads.num_kv_heads;
  const bool rotates = is_rotary && !is_value;
  const bool is_stored = in.slots != nullptr && head >= heads.num_heads;
  if (!rotates && !is_stored) return;

  T* const vector =
      in.qkv + (token * (heads.num_heads + 2 * heads.num_kv_heads) + head) * heads.head_dim + start;
  const auto first = row_of(vector, 0, half).load(column);
  const auto second = row_of(vector, 1, half).load(column);
  const float* const rotation = rotates ? in.rotation : nullptr;
  const auto cosine = row_of(rotation, 2 * token, half).load(column);
  const auto sine = row_of(rotation, 2 * token + 1, half).load(column);
  const int64_t slot = is_stored ? in.slots[token] : 0;
  const auto write_to = [&](T* target) {
    row_of(target, 0, half).store(column, [&](int i) {
      return rotates ? first[i] * cosine[i] - second[i] * sine[i] * in.direction : first[i];
    });
    row_of(target, 1, half).store(column, [&](int i) {
      return rotates ? second[i] * cosine[i] + first[i] * sine[i] * in.direction : second[i];
    });
  };

  if (rotates) write_to(vector);
  if (is_stored) {
    const int64_t key_head = head - heads.num_heads - (is_value ? heads.num_kv_heads : 0);
    const int64_t row =
        (slot / page_tokens * heads.num_kv_heads + key_head) * page_tokens + slot % page_tokens;
    write_to((is_value ? in.cached_values : in.cached_keys) + row * heads.head_dim + start);
  }
}

template <typename T>
__device__ __forceinline__ void rotate_and_store_token(const Rope<T>& in, int64_t token) {
  const auto packs_in_half = [](int width) { return (width / 2 + pack_size - 1) / pack_size; };
  const int rotary_packs = packs_in_half(in.rotation_width);
  const int head_packs =
      rotary_packs + packs_in_half(static_cast<int>(in.heads.head_dim) - in.rotation_width);
  const int packs = static_cast<int>(in.heads.num_heads + 2 * in.heads.num_kv_heads) * head_packs;
  for (int pack = threadIdx.x; pack < packs; pack += block_threads) {
    const int index = pack % head_packs;
    const bool is_rotary = index < rotary_packs;
    rotate_and_store(in, token, pack / head_packs, is_rotary,
                     (is_rotary ? index : index - rotary_packs) * pack_size);
  }
}

template <typename T>
__device__ __forceinline__ void run(const Rope<T>& in) {
  rotate_and_store_token(in, blockIdx.x);
}

template <typename T>
__device__ __forceinline__ void run(const CollectQkvGradient<T>& in) {
  const int64_t token = blockIdx.x;
  T* const queries = in.qkv + token * (in.query_width + 2 * in.key_width);
  for_each_pack(in.query_width, [&](int64_t column) {
    const auto gradient = row_of(in.queries, token, in.query_width).load(column);
    row_of(queries, 0, in.query_width).store(column, [&](int i) { return gradient[i]; });
  });

  const int32_t* const copies = in.copies + 3 * token;
  for_each_pack(in.key_width, [&](int64_t column) {
    float key_sum[pack_size] = {};
    float value_sum[pack_size] = {};
    for (int sequence = copies[0]; sequence < copies[1]; ++sequence) {
      const int64_t row = in.key_starts[sequence] + copies[2];
      const auto key = row_of(in.keys, row, in.key_width).load(column);
      const auto value = row_of(in.values, row, in.key_width).load(column);
#pragma unroll
      for (int i = 0; i < pack_size; ++i) {
        key_sum[i] += key[i];
        value_sum[i] += value[i];
      }
    }
    row_of(queries + in.query_width, 0, in.key_width).store(column, [&](int i) { return key_sum[i]; });
    row_of(queries + in.query_width, 1, in.key_width).store(column, [&](int i) { return value_sum[i]; });
  });
}

}  // namespace burnish::ops::cuda
