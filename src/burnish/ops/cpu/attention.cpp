// Attention over a packed batch. A task is one query head and one prefix tree of segments. It walks the tree
// depth first, and keeps the current sequence's keys and values in a stack indexed by position, so a shared
// prefix is processed only once.

#include <atomic>

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"
#include "burnish/ops/split_heads.h"

namespace burnish::ops::cpu {
namespace {

/// Returns the range of segments in each prefix tree.
std::vector<Range> trees_of(const std::vector<Segment>& segments) {
  std::vector<Range> trees;
  for (int64_t index = 0; index < std::ssize(segments); ++index) {
    if (segments[index].prefix < 0) trees.push_back({index, index});
    ++trees.back().last;
  }
  return trees;
}

/// Pops a segment's key and value gradients off their stacks, after all segments that continue it are done.
void pop_gradients(const SegmentArguments& task, const Segment& segment) {
  const AttentionShape heads = task.heads;
  for (int64_t offset = 0; offset < segment.length; ++offset) {
    float* target =
        task.gradient + (segment.start + offset) * 3 * heads.query_width() + task.head * heads.head_dim;
    for (float* stack : {task.key_gradients, task.value_gradients}) {
      float* row = stack + (segment.position + offset) * heads.head_dim;
      target += heads.query_width();
      std::copy_n(row, heads.head_dim, target);
      std::fill_n(row, heads.head_dim, 0);
    }
  }
}

/// Starts the stacks with the cached keys and values. The keys are scaled, as the kernel's are.
void push_past(const SegmentArguments& task, const float* past, int64_t tokens) {
  const AttentionShape heads = task.heads;
  const int64_t width = heads.head_dim;
  for (int64_t token = 0; token < tokens; ++token) {
    const float* key =
        past + token * 2 * heads.key_width() + task.head / (heads.num_heads / heads.num_kv_heads) * width;
    float* scaled = task.keys + token * width;
#pragma omp simd
    for (int64_t index = 0; index < width; ++index) scaled[index] = key[index] * task.scale;
    std::copy_n(key + heads.key_width(), width, task.values + token * width);
  }
}

void attend_tree(SegmentArguments task, const std::vector<Segment>& segments, Range tree, const float* past) {
  int64_t longest = 0;
  for (int64_t index = tree.first; index < tree.last; ++index) {
    longest = std::max(longest, segments[index].position + segments[index].length);
  }
  const int64_t stack = round_up(longest, cache_line_words) * task.heads.head_dim;
  task.keys = static_cast<float*>(
      scratch(4 * stack + tile_queries * (longest + 5 * task.heads.head_dim + 2 * block_keys + 2)));
  task.values = task.keys + stack;
  task.key_gradients = task.keys + 2 * stack;
  task.value_gradients = task.keys + 3 * stack;
  if (task.gradient) std::fill_n(task.key_gradients, 2 * stack, 0);
  push_past(task, past, segments[tree.first].cached());

  for (int64_t index = tree.first; index < tree.last; ++index) {
    task.start = segments[index].start;
    task.length = segments[index].length;
    task.position = segments[index].position;
    kernels().attend_segment(task, task.keys + 4 * stack);
    const int64_t continued = index + 1 < tree.last ? segments[index + 1].prefix : -1;
    for (int64_t done = index; task.gradient && done > continued; done = segments[done].prefix) {
      pop_gradients(task, segments[done]);
    }
  }
}

/// Trees differ in size, so tasks are scheduled dynamically. No two tasks write to the same element.
void attend_trees(const SegmentArguments& shared, const Layout& layout, const float* past = nullptr) {
  const std::vector<Range> trees = trees_of(layout.segments);
  const std::vector<int64_t> starts = past_starts(layout.segments);
  const int64_t pieces = std::ssize(trees) * shared.heads.num_heads;
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, pieces, 1, [&](int64_t, int64_t) {
    SegmentArguments task = shared;
    for (int64_t piece = next++; piece < pieces; piece = next++) {
      task.head = piece % task.heads.num_heads;
      const Range tree = trees[piece / task.heads.num_heads];
      attend_tree(task, layout.segments, tree, past + starts[tree.first] * 2 * task.heads.key_width());
    }
  });
}

SegmentArguments arguments_of(const Tensor& qkv, const AttentionOutput& attended, AttentionShape heads,
                              int64_t window) {
  return {heads,
          static_cast<float>(heads.score_scale()),
          window,
          pointer(qkv),
          pointer(attended.output),
          pointer(attended.log_sum_exp)};
}

}  // namespace

AttentionOutput attention(const Tensor& qkv, AttentionShape heads, const Layout& layout, int64_t window,
                          const Tensor& past) {
  const Tensor wide = qkv.to(at::kFloat);
  const Tensor wide_past = past.defined() ? past.to(at::kFloat) : past;
  const AttentionOutput attended = empty_attention_output(wide, heads);
  attend_trees(arguments_of(wide, attended, heads, window), layout, pointer(wide_past));
  return {attended.output.to(qkv.scalar_type()), attended.log_sum_exp};
}

Tensor attention_backward(const Tensor& output_gradient, const Tensor& qkv, const AttentionOutput& attended,
                          AttentionShape heads, const Layout& layout, int64_t window) {
  const Tensor wide = qkv.to(at::kFloat);
  const Tensor grad_output = output_gradient.to(at::kFloat);
  const AttentionOutput wide_attended{attended.output.to(at::kFloat), attended.log_sum_exp};
  const int64_t tokens = qkv.size(0);
  const Tensor by_query_head = wide.new_empty({tokens, 3 * heads.query_width()});
  SegmentArguments task = arguments_of(wide, wide_attended, heads, window);
  task.output_gradient = pointer(grad_output);
  task.gradient = pointer(by_query_head);
  attend_trees(task, layout);

  if (heads.num_kv_heads == heads.num_heads) return by_query_head.to(qkv.scalar_type());
  const Tensor by_group =
      by_query_head.slice(1, heads.query_width())
          .view({tokens, 2 * heads.num_kv_heads, heads.num_heads / heads.num_kv_heads, heads.head_dim});
  return at::cat({by_query_head.narrow(1, 0, heads.query_width()), by_group.sum(2).flatten(1)}, 1)
      .to(qkv.scalar_type());
}

}  // namespace burnish::ops::cpu
