#pragma once

// A warp computes attention on the tensor cores for a tile of 16 queries, which may belong to several
// sequences, one page at a time. A page that several queries share, such as a page of a group's prompt, is
// read only once. The next page is loaded into registers while the warp computes with the current one.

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

/// A page that some of the tile's queries attend to.
struct PageVisit {
  int page;           ///< Negative after the last visit.
  SlotRange seen[2];  ///< The slots that each of this lane's queries attends to.
  SlotRange loaded;   ///< The slots that any query of the tile attends to.
};

/// Lists a warp's visits: for each of the indices `next_index`, `next_index + step` and so on in the page
/// tables, the distinct pages that the queries have there. The whole warp must make each call.
struct PageCursor {
  int next_index;
  int step;
  int end_entry;  ///< The largest of all the queries'.
  SlotRange slots[2] = {};
  int wanted[2] = {-1, -1};  ///< Each query's page at the current index, until it has been visited.

  template <typename T>
  __device__ __forceinline__ PageVisit advance(const PagedQuery<T> (&queries)[2]) {
    PageVisit visit;
    while (true) {
      visit.page = warp_max(max(wanted[0], wanted[1]));
      if (visit.page >= 0 || next_index * page_tokens >= end_entry) break;
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        slots[q] = queries[q].slots_in(next_index);
        wanted[q] = slots[q].first < slots[q].end ? static_cast<int>(queries[q].pages[next_index]) : -1;
      }
      next_index += step;
    }
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const bool attends = visit.page >= 0 && wanted[q] == visit.page;
      visit.seen[q] = attends ? slots[q] : SlotRange{static_cast<int>(page_tokens), 0};
      if (attends) wanted[q] = -1;
    }
    visit.loaded.first = -warp_max(-min(visit.seen[0].first, visit.seen[1].first));
    visit.loaded.end = warp_max(max(visit.seen[0].end, visit.seen[1].end));
    return visit;
  }
};

/// A lane's part of 64 columns of the rows `line` and `line + 8` of queries or keys.
template <typename T>
struct ScoreOperands {
  Pack<T, 8> packs[2][2];
};

/// A lane's part of the tile's columns of a page's values.
template <typename T>
struct ValueOperands {
  Pack<T, 8> packs[4];
};

/// What a lane loads of a page ahead of its use. Any further columns of the keys are loaded when they are
/// needed.
template <typename T>
struct PrefetchedPage {
  static constexpr int key_tiles = is_float<T> ? 1 : 2;  ///< More would spill registers.
  ScoreOperands<T> keys[key_tiles];
  ValueOperands<T> values;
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
    const int end_entry = warp_max(max(queries[0].end_entry, queries[1].end_entry));
    PageCursor cursor = {first, step, end_entry};
    PageVisit visit = cursor.advance(queries);
    PrefetchedPage<T> page = prefetch(visit);
    while (visit.page >= 0) {
      const PageVisit next = cursor.advance(queries);
      float scores[2][4] = {};
      score_page(scores, visit, page);
      // The scores come before the prefetch, so that its keys can reuse the registers, and so that the
      // queries' loads do not queue behind it.
      const ValueOperands<T> page_values = page.values;
      page = prefetch(next);
      add_values(scores, visit.seen, page_values);
      visit = next;
    }
  }

  /// Returns the page slot of each of the four scores that `multiply_tiles` gives this lane for a query.
  __device__ __forceinline__ int slot_of(int index) const { return index / 2 * 8 + 2 * quarter + index % 2; }

  /// A slot that no query attends to may hold NaN. Multiplying by zero would not remove that, so its row is
  /// empty and loads as zeros.
  __device__ __forceinline__ Row<const T> row_in(const T* cache, const PageVisit& visit, int slot) const {
    return {cache + (max(visit.page, 0) * page_stride + int64_t{slot} * width),
            slot >= visit.loaded.first && slot < visit.loaded.end ? width : 0};
  }

  __device__ __forceinline__ ScoreOperands<T> load_rows(Row<const T> upper, Row<const T> lower,
                                                        int column) const {
    const int start = column + 8 * quarter;
    return {{{upper.template load<8>(start), upper.template load<8>(start + 32)},
             {lower.template load<8>(start), lower.template load<8>(start + 32)}}};
  }

  __device__ __forceinline__ ScoreOperands<T> load_keys(const PageVisit& visit, int column) const {
    return load_rows(row_in(keys, visit, line), row_in(keys, visit, line + 8), column);
  }

  __device__ __forceinline__ PrefetchedPage<T> prefetch(const PageVisit& visit) const {
    PrefetchedPage<T> page;
#pragma unroll
    for (int tile = 0; tile < PrefetchedPage<T>::key_tiles; ++tile)
      page.keys[tile] = load_keys(visit, 64 * tile);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      page.values.packs[i] = row_in(values, visit, slot_of(i)).template load<8>(first_column + 8 * line);
    }
    return page;
  }

  /// Adds queries · keys into the scores of each half of the page.
  __device__ __forceinline__ void score_page(float (&scores)[2][4], const PageVisit& visit,
                                             const PrefetchedPage<T>& page) const {
#pragma unroll
    for (int tile = 0; tile < PrefetchedPage<T>::key_tiles; ++tile) {
      if (64 * tile < width) add_scores(scores, page.keys[tile], 64 * tile);
    }
#pragma unroll 1
    for (int column = 64 * PrefetchedPage<T>::key_tiles; column < width; column += 64) {
      add_scores(scores, load_keys(visit, column), column);
    }
  }

  /// Updates the online softmax with a page's scores, and adds its weighted values to the outputs.
  __device__ __forceinline__ void add_values(const float (&scores)[2][4], const SlotRange (&seen)[2],
                                             const ValueOperands<T>& page_values) {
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
                     Operand<T>::of([&](int i) { return page_values.packs[i][column]; }));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& output = running[i / 2].output[i % 2 * 8 + column];
        // This condition stops one sequence's infinities from reaching the other sequences in the tile.
        if (seen[i / 2].end > 0) output = output * rescale[i / 2] + sum[i];
      }
    }
  }

  /// Adds the products of the 64 columns from `column`.
  __device__ __forceinline__ void add_scores(float (&scores)[2][4], const ScoreOperands<T>& page_keys,
                                             int column) const {
    const ScoreOperands<T> tile_queries = load_rows(queries[0].vector, queries[1].vector, column);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto operand = [&](const Pack<T, 8>(&packs)[2]) {
        return Operand<T>::of([&](int i) { return packs[step / 2][step % 2 * 4 + i]; });
      };
      const Operand<T> upper = operand(tile_queries.packs[0]);
      const Operand<T> lower = operand(tile_queries.packs[1]);
      multiply_tiles(scores[0], upper, lower, operand(page_keys.packs[0]));
      multiply_tiles(scores[1], upper, lower, operand(page_keys.packs[1]));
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
