#pragma once

// A warp computes attention on the tensor cores for a tile of 16 queries, which may belong to several
// sequences, one page at a time. A page that several queries share, such as a page of a group's prompt, is
// read only once.

#include "burnish/ops/cuda/kernels/reduce.cuh"
#include "burnish/ops/cuda/kernels/tile_product.cuh"

namespace burnish::ops::cuda {

static_assert(page_tokens == 16 && attention_tile_queries == 16 && attention_tile_columns == 64,
              "The division of work among lanes below depends on the shape of multiply_tiles.");

/// The slots [first, end) of a page.
struct SlotRange {
  int first;
  int end;
};

/// One query head of one sequence. Its pages are treated as one array of entries. It attends to [first_entry,
/// end_entry), except for the unused end of the prompt's last page. A default-constructed query attends to
/// nothing.
template <typename T>
struct PagedQuery {
  Row<const T> vector = {nullptr, 0};
  const int64_t* pages = nullptr;
  int prompt_length = 0;
  int first_entry = 0;
  int end_entry = 0;

  __device__ __forceinline__ SlotRange slots_in(int page_index) const {
    constexpr int slots = page_tokens;
    const int start = page_index * slots;
    const int end = start < prompt_length ? min(end_entry, prompt_length) : end_entry;
    return {max(first_entry - start, 0), min(end - start, slots)};
  }
};

/// One lane's part of a query's online softmax.
struct OnlineSoftmax {
  float largest = -FLT_MAX;
  float total = 0;        ///< Over this lane's keys only.
  float output[16] = {};  ///< The tile's columns from 16 * quarter.
};

/// Each lane holds the queries `line` and `line + 8` of the tile. The whole warp must make each call.
template <typename T>
struct PageWalk {
  PagedQuery<T> queries[2];
  const T* keys;    ///< The key head's keys in page 0.
  const T* values;  ///< The key head's values in page 0.
  int64_t page_stride;
  int width;
  int first_column;
  float scale;
  OnlineSoftmax running[2] = {};
  int line = static_cast<int>(threadIdx.x) % warp_lanes / 4;
  int quarter = static_cast<int>(threadIdx.x) % 4;

  /// Attends to the pages at indices `first`, `first + step` and so on in the queries' page tables.
  __device__ __forceinline__ void walk(int first, int step) {
    const int end_entry = __reduce_max_sync(whole_warp, max(queries[0].end_entry, queries[1].end_entry));
    for (int page_index = first; page_index * page_tokens < end_entry; page_index += step) {
      SlotRange slots[2];
      int wanted[2];
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        slots[q] = queries[q].slots_in(page_index);
        wanted[q] = slots[q].first < slots[q].end ? static_cast<int>(queries[q].pages[page_index]) : -1;
      }
      while (true) {
        const int page = __reduce_max_sync(whole_warp, max(wanted[0], wanted[1]));
        if (page < 0) break;
        SlotRange seen[2];
#pragma unroll
        for (int q = 0; q < 2; ++q) {
          seen[q] = wanted[q] == page ? slots[q] : SlotRange{static_cast<int>(page_tokens), 0};
          if (wanted[q] == page) wanted[q] = -1;
        }
        attend(page, seen);
      }
    }
  }

  /// Returns the page slot of each of the four scores that `multiply_tiles` gives this lane for a query.
  __device__ __forceinline__ int slot_of(int index) const {
    return index / 2 * 8 + 2 * quarter + index % 2;
  }

  __device__ __forceinline__ void attend(int page, const SlotRange (&seen)[2]) {
    // A slot that no query attends to may hold NaN. Multiplying by zero would not remove that, so the slot is
    // not loaded.
    const int first = -__reduce_max_sync(whole_warp, -min(seen[0].first, seen[1].first));
    const int end = __reduce_max_sync(whole_warp, max(seen[0].end, seen[1].end));
    const auto row_in = [&](const T* cache, int slot) {
      return Row<const T>{cache + (page * page_stride + int64_t{slot} * width),
                          slot >= first && slot < end ? width : 0};
    };

    Pack<T, 8> page_values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      page_values[i] = row_in(values, slot_of(i)).template load<8>(first_column + 8 * line);
    }
    float scores[2][4] = {};
    const Row<const T> page_keys[2] = {row_in(keys, line), row_in(keys, line + 8)};
#pragma unroll 1
    for (int column = 0; column < width; column += 64) add_scores(scores, page_keys, column);

    Operand<T> weights[2];
    float rescale[2];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int at = 2 * q;
      const float own[4] = {scores[0][at], scores[0][at + 1], scores[1][at], scores[1][at + 1]};
      weights[q] = update_softmax(own, seen[q], running[q], rescale[q]);
    }

#pragma unroll
    for (int column = 0; column < 8; ++column) {
      float sum[4] = {};
      multiply_tiles(sum, weights[0], weights[1],
                     Operand<T>::of([&](int i) { return page_values[i][column]; }));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& output = running[i / 2].output[i % 2 * 8 + column];
        // This condition stops one sequence's infinities from reaching the other sequences in the tile.
        if (seen[i / 2].end > 0) output = output * rescale[i / 2] + sum[i];
      }
    }
  }

  /// Adds 64 columns of queries · keys into the scores of each half of the page.
  __device__ __forceinline__ void add_scores(float (&scores)[2][4], const Row<const T> (&page_keys)[2],
                                             int column) const {
    Pack<T, 8> key_packs[2][2];
    Pack<T, 8> query_packs[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int start = column + i % 2 * 32 + 8 * quarter;
      key_packs[i / 2][i % 2] = page_keys[i / 2].template load<8>(start);
      query_packs[i / 2][i % 2] = queries[i / 2].vector.template load<8>(start);
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto operand = [&](const Pack<T, 8>(&packs)[2]) {
        return Operand<T>::of([&](int i) { return packs[step / 2][step % 2 * 4 + i]; });
      };
      const Operand<T> upper = operand(query_packs[0]);
      const Operand<T> lower = operand(query_packs[1]);
      multiply_tiles(scores[0], upper, lower, operand(key_packs[0]));
      multiply_tiles(scores[1], upper, lower, operand(key_packs[1]));
    }
  }

  /// Updates a query's online softmax with new scores. Returns their weights, and sets `rescale` to the
  /// factor for the earlier output.
  __device__ __forceinline__ Operand<T> update_softmax(const float (&scores)[4], SlotRange seen,
                                                       OnlineSoftmax& softmax, float& rescale) const {
    float weights[4];
    float largest = softmax.largest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = slot_of(i) >= seen.first && slot_of(i) < seen.end ? scores[i] * scale : -INFINITY;
      largest = fmaxf(largest, weights[i]);
    }
    largest = warp_reduce<4>(largest, Max());
    rescale = __expf(softmax.largest - largest);
    softmax.largest = largest;
    softmax.total *= rescale;
#pragma unroll
    for (float& weight : weights) {
      weight = __expf(weight - largest);
      softmax.total += weight;
    }
    return Operand<T>::of([&](int i) { return rounded<T>(weights[i]); });
  }
};

}  // namespace burnish::ops::cuda
