#pragma once

// A tile's pages are dealt round-robin to its splits, and each split's to its warps. So the splits have equal
// work for any length and window. The partial softmax results of the warps, and then of the splits, are
// merged.

#include "burnish/ops/cuda/kernels/page_walk.cuh"

namespace burnish::ops::cuda {

/// Each warp's partial result for each query of the tile.
struct WarpResults {
  float largest[block_warps][attention_tile_queries];
  float total[block_warps][attention_tile_queries];
  float output[block_warps][attention_tile_queries]
              [attention_tile_columns + 1];  ///< Padded to avoid bank conflicts.
};

/// The work of this block.
template <typename T>
struct AttentionTile {
  const PagedAttention<T>& in;
  int group = static_cast<int>(in.heads.num_heads) / static_cast<int>(in.heads.num_kv_heads);
  int key_head = static_cast<int>(blockIdx.y) % static_cast<int>(in.heads.num_kv_heads);
  int first_column =
      static_cast<int>(blockIdx.y) / static_cast<int>(in.heads.num_kv_heads) * attention_tile_columns;

  struct QueryIndex {
    bool exists;
    int64_t sequence;
    int64_t head;
  };

  __device__ __forceinline__ QueryIndex index_of(int query) const {
    const int index = static_cast<int>(blockIdx.x) * in.tile_queries + query;
    return {query < in.tile_queries && index / group < in.sequences, index / group,
            key_head * group + index % group};
  }

  __device__ __forceinline__ PagedQuery<T> query_at(int query) const {
    const QueryIndex place = index_of(query);
    if (!place.exists) return {};
    const int64_t prompt_length = in.prompt_lengths[place.sequence];
    const int64_t position = in.positions[place.sequence];
    const int64_t gap = (page_tokens - prompt_length % page_tokens) % page_tokens;
    const auto entry = [&](int64_t at) { return static_cast<int>(at < prompt_length ? at : at + gap); };
    const int64_t row = place.sequence * (in.heads.num_heads + 2 * in.heads.num_kv_heads) + place.head;
    return {row_of(in.qkv, row, in.heads.head_dim), in.pages + place.sequence * in.max_pages,
            static_cast<int>(prompt_length),
            entry(in.window > 0 && position >= in.window ? position - in.window + 1 : 0),
            entry(position) + 1};
  }

  __device__ __forceinline__ void attend(WarpResults& results) const {
    const int warp = static_cast<int>(threadIdx.x) / warp_lanes;
    const int line = static_cast<int>(threadIdx.x) % warp_lanes / 4;
    const int64_t head_size = page_tokens * in.heads.head_dim;
    PageWalk<T> walk = {{query_at(line), query_at(line + 8)},
                        in.cached_keys + key_head * head_size,
                        in.cached_values + key_head * head_size,
                        in.heads.num_kv_heads * head_size,
                        static_cast<int>(in.heads.head_dim),
                        first_column,
                        in.scale};
    walk.walk(warp * gridDim.z + blockIdx.z, block_warps * gridDim.z);

#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const OnlineSoftmax& running = walk.running[q];
      const int query = line + 8 * q;
      const float total = warp_reduce<4>(running.total, Plus());
      if (walk.quarter == 0) {
        results.largest[warp][query] = running.largest;
        results.total[warp][query] = total;
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) results.output[warp][query][16 * walk.quarter + i] = running.output[i];
    }
  }

  /// Each thread merges one pack of one query.
  __device__ __forceinline__ void merge(const WarpResults& results) const {
    static_assert(attention_tile_queries * attention_tile_columns == tile_size);
    const int query = static_cast<int>(threadIdx.x) * pack_size / attention_tile_columns;
    const int column = static_cast<int>(threadIdx.x) * pack_size % attention_tile_columns;
    const QueryIndex place = index_of(query);
    if (!place.exists) return;

    float largest = -FLT_MAX;
    for (const auto& of_warp : results.largest) largest = fmaxf(largest, of_warp[query]);
    float total = 0;
    float sum[pack_size] = {};
    for (int warp = 0; warp < block_warps; ++warp) {
      const float weight = __expf(results.largest[warp][query] - largest);
      total += weight * results.total[warp][query];
#pragma unroll
      for (int i = 0; i < pack_size; ++i) sum[i] += weight * results.output[warp][query][column + i];
    }

    // The total is 0 if this split had none of the query's pages.
    const float inverse_total = total == 0 ? 0.0F : 1.0F / total;
    const auto output = [&](int i) { return sum[i] * inverse_total; };
    const int64_t row = (blockIdx.z * in.sequences + place.sequence) * in.heads.num_heads + place.head;
    row_of(in.output, row, in.heads.head_dim).store(first_column + column, output);
    row_of(in.split_outputs, row, in.heads.head_dim).store(first_column + column, output);
    if (first_column + column == 0) in.log_sum_exp[row] = largest + logf(total);
  }
};

template <typename T>
__device__ __forceinline__ void run(const PagedAttention<T>& in) {
  WarpResults& results = shared<WarpResults>();
  const AttentionTile<T> tile = {in};
  tile.attend(results);
  __syncthreads();
  tile.merge(results);
}

/// `MergeSplits` divides its threads into groups that each cover the tile's columns, and deals them the
/// splits.
inline constexpr int merge_groups = tile_size / attention_tile_columns;

struct GroupSums {
  float total[merge_groups];
  float output[merge_groups][attention_tile_columns];
};

template <typename T>
__device__ __forceinline__ void run(const MergeSplits<T>& in) {
  const auto row_in = [](int64_t split) { return split * gridDim.x + blockIdx.x; };
  float largest = -FLT_MAX;
  for (int split = threadIdx.x; split < in.splits; split += block_threads)
    largest = fmaxf(largest, in.split_log_sum_exp[row_in(split)]);
  largest = block_reduce<block_threads>(largest, Max());

  const int group = static_cast<int>(threadIdx.x) * pack_size / attention_tile_columns;
  const int in_tile = static_cast<int>(threadIdx.x) * pack_size % attention_tile_columns;
  const int column = static_cast<int>(blockIdx.y) * attention_tile_columns + in_tile;
  float total = 0;
  float sum[pack_size] = {};
  for (int split = group; split < in.splits; split += merge_groups) {
    const auto output = row_of(in.split_outputs, row_in(split), in.width).load(column);
    const float weight = __expf(in.split_log_sum_exp[row_in(split)] - largest);
    total += weight;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) sum[i] += weight * output[i];
  }
  GroupSums& sums = shared<GroupSums>();
  if (in_tile == 0) sums.total[group] = total;
#pragma unroll
  for (int i = 0; i < pack_size; ++i) sums.output[group][in_tile + i] = sum[i];
  __syncthreads();
  if (group > 0) return;

  for (int other = 1; other < merge_groups; ++other) {
    total += sums.total[other];
#pragma unroll
    for (int i = 0; i < pack_size; ++i) sum[i] += sums.output[other][in_tile + i];
  }
  row_of(in.output, blockIdx.x, in.width).store(column, [&](int i) { return sum[i] / total; });
  if (column == 0) in.log_sum_exp[blockIdx.x] = largest + logf(total);
}

}  // namespace burnish::ops::cuda
