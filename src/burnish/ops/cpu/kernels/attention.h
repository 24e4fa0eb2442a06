#pragma once

// Causal attention for one segment and one head, computed a tile of queries at a time. Scores are stored
// transposed, [keys, queries], so that each query has its own SIMD lane and the keys and values need no
// packing.

#include "burnish/ops/cpu/kernels/product.h"
#include "burnish/ops/cpu/kernels/transpose.h"

namespace burnish::ops::cpu::BURNISH_LEVEL {

/// Computes left [rows, inner] · right [inner, columns], and writes or adds it to `out`.
inline void multiply_small(FloatMatrix left, FloatMatrix right, FloatMatrix out, int64_t rows, int64_t inner,
                           int64_t columns, bool adds) {
  multiply_panels<false>({.left = reinterpret_cast<const Word*>(left.data),
                          .panel_stride = panel_rows * left.row_stride,
                          .row_stride = left.row_stride,
                          .word_stride = left.column_stride,
                          .right = reinterpret_cast<const Word*>(right.data),
                          .right_panel_stride = panel_columns,
                          .right_word_stride = right.row_stride,
                          .rows = rows,
                          .columns = columns,
                          .words = inner,
                          .addend = adds ? out : FloatMatrix{},
                          .out = out});
}

inline void copy_rows(const float* source, int64_t stride, int64_t rows, int64_t width, float scale,
                      float* target) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(width, [&](int64_t index, auto count) {
      store(target + row * width + index, load(source + row * stride + index, count) * scale, count);
    });
  }
}

class QueryTile {
 public:
  /// Creates the tile of queries that starts at `offset` in the segment.
  QueryTile(const SegmentArguments& task, int64_t offset, float* scratch)
      : task_(task),
        width_(task.heads.head_dim),
        token_(task.start + offset),
        position_(task.position + offset),
        queries_(smaller(tile_queries, task.length - offset)),
        columns_((queries_ + lanes - 1) / lanes * lanes),
        keys_{task.window > 0 ? larger<int64_t>(position_ + 1 - task.window, 0) : 0, position_ + queries_},
        scratch_(scratch) {}

  void forward() {
    float* queries = load_transposed(tile_start(task_.qkv, task_.heads.qkv_width()), task_.heads.qkv_width());
    float* sums = allocate(width_);
    float* scores = allocate(keys_.last - keys_.first);
    multiply_by_queries(task_.keys, keys_, queries, scores);
    float* scales = allocate(1);
    for (int64_t column = 0; column < columns_; column += lanes)
      store(scales + column, 1 / exponentiate(scores, column));
    for_each_key_block([&](Range keys) {
      sum_over_keys(task_.values, keys, scores + (keys.first - keys_.first) * tile_queries, sums);
    });
    for_each_offset(width_, [&](int64_t, int64_t column, int64_t place) {
      store(sums + place, load(sums + place) * load(scales + column));
    });
    store_transposed(sums, tile_start(task_.output, task_.heads.query_width()), task_.heads.query_width());
  }

  void backward() {
    const AttentionShape heads = task_.heads;
    const float* own_queries = tile_start(task_.qkv, heads.qkv_width());
    const float* own_grad_output = tile_start(task_.output_gradient, heads.query_width());
    float* query_rows = allocate(width_);
    float* grad_output_rows = allocate(width_);
    copy_rows(own_queries, heads.qkv_width(), queries_, width_, task_.scale, query_rows);
    copy_rows(own_grad_output, heads.query_width(), queries_, width_, 1, grad_output_rows);
    float* queries = load_transposed(own_queries, heads.qkv_width());
    float* grad_output = load_transposed(grad_output_rows, width_);
    const float* log_sum_exp = allocate_per_query([&](int64_t query) { return *log_sum_exp_of(query); });
    const float* delta = allocate_per_query([&](int64_t query) {
      const float* output = tile_start(task_.output, heads.query_width()) + query * heads.query_width();
      return sum_over(width_, [&](int64_t index, auto count) {
        return load(output + index, count) * load(grad_output_rows + query * width_ + index, count);
      });
    });

    float* grad_queries = allocate(width_);
    float* probs = allocate(block_keys);
    float* grad_scores = allocate(block_keys);
    for_each_key_block([&](Range keys) {
      multiply_by_queries(task_.keys, keys, queries, probs);
      multiply_by_queries(task_.values, keys, grad_output, grad_scores);
      for_each_offset(keys.last - keys.first, [&](int64_t key, int64_t column, int64_t place) {
        const Floats prob =
            exp(masked(load(probs + place), keys.first + key, column) - load(log_sum_exp + column));
        store(probs + place, prob);
        store(grad_scores + place, prob * (load(grad_scores + place) - load(delta + column)));
      });
      sum_over_queries(probs, grad_output_rows, keys, task_.value_gradients);
      sum_over_queries(grad_scores, query_rows, keys, task_.key_gradients);
      sum_over_keys(task_.keys, keys, grad_scores, grad_queries);
    });
    store_transposed(grad_queries, tile_start(task_.gradient, 3 * heads.query_width()),
                     3 * heads.query_width());
  }

 private:
  /// Allocates [rows, tile_queries] floats from the scratch buffer.
  float* allocate(int64_t rows) {
    scratch_ += rows * tile_queries;
    return scratch_ - rows * tile_queries;
  }

  float* load_transposed(const float* rows, int64_t stride) {
    float* result = allocate(width_);
    if (queries_ < columns_) std::memset(result, 0, width_ * tile_queries * sizeof(float));
    transpose(rows, stride, queries_, width_, result, tile_queries);
    return result;
  }

  template <typename Value>
  const float* allocate_per_query(Value value) {
    float* result = allocate(1);
    for (int64_t query = 0; query < columns_; ++query) result[query] = query < queries_ ? value(query) : 0;
    return result;
  }

  void store_transposed(const float* source, float* rows, int64_t stride) const {
    transpose(source, tile_queries, width_, queries_, rows, stride);
  }

  /// Returns the address of this tile's first token and this head, in a tensor with `stride` floats per
  /// token.
  template <typename Float>
  Float* tile_start(Float* tensor, int64_t stride) const {
    return tensor + token_ * stride + task_.head * width_;
  }

  float* log_sum_exp_of(int64_t query) const {
    return task_.log_sum_exp + (token_ + query) * task_.heads.num_heads + task_.head;
  }

  template <typename Visit>
  void for_each_key_block(Visit visit) const {
    for (int64_t first = keys_.first; first < keys_.last; first += block_keys) {
      visit(Range{first, smaller(first + block_keys, keys_.last)});
    }
  }

  template <typename Visit>
  void for_each_offset(int64_t rows, Visit visit) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns_; column += lanes)
        visit(row, column, row * tile_queries + column);
    }
  }

  /// out [keys, queries] = stack [keys, width] · transposed [width, queries]
  void multiply_by_queries(float* stack, Range keys, float* transposed, float* out) const {
    multiply_small({stack + keys.first * width_, width_, 1}, {transposed, tile_queries, 1},
                   {out, tile_queries, 1}, keys.last - keys.first, width_, columns_, /*adds=*/false);
  }

  /// sums [width, queries] += stack [keys, width]ᵀ · weights [keys, queries], from zero at the first block.
  void sum_over_keys(float* stack, Range keys, float* weights, float* sums) const {
    multiply_small({stack + keys.first * width_, 1, width_}, {weights, tile_queries, 1},
                   {sums, tile_queries, 1}, width_, keys.last - keys.first, columns_,
                   /*adds=*/keys.first > keys_.first);
  }

  /// stack [keys, width] += weights [keys, queries] · rows [queries, width]
  void sum_over_queries(float* weights, float* rows, Range keys, float* stack) const {
    multiply_small({weights, tile_queries, 1}, {rows, width_, 1}, {stack + keys.first * width_, width_, 1},
                   keys.last - keys.first, queries_, width_, /*adds=*/true);
  }

  /// Sets the score to -inf for queries that do not attend to the key. For a key after the query, the
  /// unsigned distance wraps around to a huge number.
  Floats masked(Floats scores, int64_t key, int64_t column) const {
    const auto reach =
        static_cast<uint32_t>(task_.window > 0 ? smaller<int64_t>(task_.window, INT32_MAX) : INT32_MAX);
    return lane_indices(position_ + column - key) < reach ? scores : splat(-infinity);
  }

  /// Replaces the scores of one vector of queries by exp(score - max), records their log-sum-exp, and returns
  /// the sums.
  Floats exponentiate(float* scores, int64_t column) const {
    float* const first = scores + column;
    const int64_t keys = keys_.last - keys_.first;
    Floats top = splat(-infinity);
    for (int64_t key = 0; key < keys; ++key) {
      const Floats score = masked(load(first + key * tile_queries), keys_.first + key, column);
      store(first + key * tile_queries, score);
      top = larger(score, top);
    }
    Floats total{};
    for (int64_t key = 0; key < keys; ++key) {
      const Floats prob = exp(load(first + key * tile_queries) - top);
      store(first + key * tile_queries, prob);
      total += prob;
    }
    for (int64_t lane = 0; lane < smaller(lanes, queries_ - column); ++lane) {
      *log_sum_exp_of(column + lane) = top[lane] + __builtin_logf(total[lane]);
    }
    return total;
  }

  SegmentArguments task_;
  int64_t width_;
  int64_t token_;
  int64_t position_;
  int64_t queries_;
  int64_t columns_;  ///< The number of queries, rounded up to whole vectors.
  Range keys_;       ///< The key positions that at least one query attends to.
  float* scratch_;
};

[[gnu::flatten]] inline void attend_segment(const SegmentArguments& task, float* scratch) {
  const AttentionShape heads = task.heads;
  const int64_t key_head = task.head / (heads.num_heads / heads.num_kv_heads);
  const float* keys =
      task.qkv + task.start * heads.qkv_width() + heads.query_width() + key_head * heads.head_dim;
  const int64_t top = task.position * heads.head_dim;
  copy_rows(keys, heads.qkv_width(), task.length, heads.head_dim, task.scale, task.keys + top);
  copy_rows(keys + heads.key_width(), heads.qkv_width(), task.length, heads.head_dim, 1, task.values + top);
  for (int64_t offset = 0; offset < task.length; offset += tile_queries) {
    QueryTile tile(task, offset, scratch);
    task.gradient ? tile.backward() : tile.forward();
  }
}

}  // namespace burnish::ops::cpu::BURNISH_LEVEL
