#pragma once

#include "burnish/ops/cpu/kernels/vector.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// Returns the vector whose lane i is the horizontal sum of vectors[i]. It overwrites `vectors`.
template <int64_t distance = lanes / 2>
Floats sum_each(Floats (&vectors)[lanes]) {
#pragma GCC unroll 8
  for (int64_t index = 0; index < distance; ++index) {
    const Floats low = vectors[index];
    const Floats high = vectors[index + distance];
    const auto mixed = [&](size_t flip) {
      return from_lanes<Floats>(
          [&](size_t lane) { return lane & distance ? high[lane ^ flip] : low[lane ^ flip]; });
    };
    vectors[index] = mixed(0) + mixed(distance);
  }
  if constexpr (distance > 1) return sum_each<distance / 2>(vectors);
  return vectors[0];
}

/// scores [page_tokens] = keys [page_tokens, width] · query, and -inf outside the `visible` entries.
inline void score_page(const float* keys, const float* query, int64_t width, Range visible, float* scores) {
  for (int64_t first = 0; first < page_tokens; first += lanes) {
    Floats products[lanes] = {};
    for_each_vector(width, [&](int64_t index, auto count) {
      const Floats part = load(query + index, count);
#pragma GCC unroll 16
      for (int64_t key = 0; key < lanes; ++key)
        products[key] += load(keys + (first + key) * width + index, count) * part;
    });
    const auto is_visible =
        lane_indices(first - visible.first) < static_cast<uint32_t>(visible.last - visible.first);
    store(scores + first, is_visible ? sum_each(products) : splat(-infinity));
  }
}

/// sum [width] += probs [page_tokens] · values [page_tokens, width], over the `visible` entries.
inline void add_page(const float* values, const float* probs, int64_t width, Range visible, float* sum) {
  constexpr int64_t unroll = 4;
  int64_t start = 0;
  for (; start + unroll * lanes <= width; start += unroll * lanes) {
    Floats parts[unroll];
    for (int64_t part = 0; part < unroll; ++part) parts[part] = load(sum + start + part * lanes);
    for (int64_t entry = visible.first; entry < visible.last; ++entry) {
      for (int64_t part = 0; part < unroll; ++part) {
        parts[part] += load(values + entry * width + start + part * lanes) * probs[entry];
      }
    }
    for (int64_t part = 0; part < unroll; ++part) store(sum + start + part * lanes, parts[part]);
  }
  for (int64_t entry = visible.first; start < width && entry < visible.last; ++entry) {
    for (int64_t index = start; index < width; ++index)
      sum[index] += values[entry * width + index] * probs[entry];
  }
}

/// Computes attention for a few adjacent sequences and one key head. It walks their pages in lockstep, so a
/// page of a shared prompt is read from memory once for all the sequences and query heads.
class PagedRows {
 public:
  PagedRows(const PagedArguments& task, Range rows, int64_t key_head, float* scratch)
      : task_(task),
        rows_(rows),
        key_head_(key_head),
        width_(task.heads.head_dim),
        group_(task.heads.num_heads / task.heads.num_kv_heads),
        scratch_(scratch) {}

  void attend() const {
    for_each_query([&](int64_t row, int64_t head, Query query) { start(row, head, query); });
    for_each_page(task_.keys, [&](const float* keys, int64_t first, Range visible, Query query) {
      score_page(keys, query.values, width_, visible, query.scores + first);
    });
    for_each_query([&](int64_t row, int64_t head, Query query) { take_softmax(row, head, query); });
    for_each_page(task_.values, [&](const float* values, int64_t first, Range visible, Query query) {
      add_page(values, query.scores + first, width_, visible, query.sum);
    });
    for_each_query([&](int64_t row, int64_t head, Query query) {
      const Array output = task_.output + (row * task_.heads.num_heads + head) * width_;
      for_each_vector(width_, [&](int64_t index, auto count) {
        store(output + index, load(query.sum + index, count), count);
      });
    });
  }

 private:
  /// One query's part of the scratch.
  struct Query {
    float* values;  ///< [width], scaled.
    float* sum;     ///< [width]
    float* scores;  ///< One score for each cache entry, later replaced by its probability.
  };

  Query query_at(int64_t row, int64_t member) const {
    const int64_t size = 2 * width_ + task_.max_pages * page_tokens;
    float* values = scratch_ + page_tokens * width_ + ((row - rows_.first) * group_ + member) * size;
    return {values, values + width_, values + 2 * width_};
  }

  int64_t entry_of(int64_t row, int64_t position) const {
    const int64_t prompt = task_.prompt_lengths[row];
    return position < prompt ? position : position + (-prompt & (page_tokens - 1));
  }

  /// Returns the range of entries that a row attends to. It may include the unused end of the prompt's last
  /// page.
  Range entries_of(int64_t row) const {
    const int64_t position = task_.positions[row];
    const int64_t oldest = task_.window > 0 ? larger<int64_t>(position + 1 - task_.window, 0) : 0;
    return {entry_of(row, oldest), entry_of(row, position) + 1};
  }

  template <typename Visit>
  void for_each_query(Visit visit) const {
    for (int64_t row = rows_.first; row < rows_.last; ++row) {
      for (int64_t member = 0; member < group_; ++member)
        visit(row, key_head_ * group_ + member, query_at(row, member));
    }
  }

  /// Returns the entries that a row attends to within the page that starts at entry `first`.
  Range visible_in(int64_t row, int64_t first) const {
    const Range entries = entries_of(row);
    const int64_t prompt = task_.prompt_lengths[row];
    const int64_t end = first < prompt ? smaller(prompt, entries.last) : entries.last;
    return {larger<int64_t>(entries.first - first, 0), smaller(end - first, page_tokens)};
  }

  /// Pages are scattered in memory, so each query prefetches a part of the next page while this one is in
  /// use.
  template <typename Visit>
  void for_each_page(Array cache, Visit visit) const {
    const int64_t size = page_tokens * width_;
    const auto page_at = [&](int64_t row, int64_t page_index) {
      const int64_t page = task_.pages[row * task_.max_pages + smaller(page_index, task_.max_pages - 1)];
      return cache + (page * task_.heads.num_kv_heads + key_head_) * size;
    };
    for (int64_t page_index = 0; page_index < task_.max_pages; ++page_index) {
      for (int64_t row = rows_.first; row < rows_.last; ++row) {
        const Range visible = visible_in(row, page_index * page_tokens);
        if (visible.first >= visible.last) continue;
        const Array page = page_at(row, page_index);
        const Array next =
            row + 1 < rows_.last ? page_at(row + 1, page_index) : page_at(rows_.first, page_index + 1);
        const float* values = as_floats(page);
        for (int64_t member = 0; member < group_; ++member) {
          for (int64_t index = member * cache_line_words; next.data != page.data && index < size;
               index += group_ * cache_line_words) {
            __builtin_prefetch((next + index).data, 0, 2);
          }
          visit(values, page_index * page_tokens, visible, query_at(row, member));
        }
      }
    }
  }

  const float* as_floats(Array page) const {
    if (!page.is_bfloat16) return static_cast<const float*>(page.data);
    for (int64_t index = 0; index < page_tokens * width_; index += lanes)
      store(scratch_ + index, load(page + index));
    return scratch_;
  }

  void start(int64_t row, int64_t head, Query query) const {
    const Array source = task_.qkv + row * task_.heads.qkv_width() + head * width_;
    const float scale = task_.scale;
    for_each_vector(width_, [&](int64_t index, auto count) {
      store(query.values + index, load(source + index, count) * scale, count);
      store(query.sum + index, Floats{}, count);
    });
  }

  void take_softmax(int64_t row, int64_t head, Query query) const {
    const Range entries = entries_of(row);
    const int64_t first = entries.first / page_tokens * page_tokens;
    const int64_t length = (entries.last - first + page_tokens - 1) / page_tokens * page_tokens;
    float* scores = query.scores + first;
    const float top = largest(scores, length);
    const float total = sum_over(length, [&](int64_t index, auto count) {
      const Floats prob = exp(load(scores + index, count) - top);
      store(scores + index, prob, count);
      return prob;
    });
    for (int64_t index = 0; index < length; index += lanes)
      store(scores + index, load(scores + index) * (1 / total));
    task_.log_sum_exp[row * task_.heads.num_heads + head] = top + __builtin_logf(total);
  }

  PagedArguments task_;
  Range rows_;
  int64_t key_head_;
  int64_t width_;
  int64_t group_;
  float* scratch_;
};

[[gnu::flatten]] inline void paged_attention(const PagedArguments& task, Range rows, int64_t key_head,
                                             float* scratch) {
  PagedRows(task, rows, key_head, scratch).attend();
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
