// The operators that only generation uses.

#include <algorithm>

#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"
#include "burnish/ops/graph.h"

namespace burnish::ops {

std::function<void()> make_graphed_callable(c10::Device device, std::function<void()> work) {
  if (!device.is_cuda()) return work;
  // A capture fails if too little memory is free, which may change later.
  constexpr int64_t calls_between_captures = 1024;
  // The warm-up run loads kernels and creates cuBLAS handles, which is not allowed during capture.
  return [device, work = std::move(work), calls = int64_t{0}, replay = std::function<void()>()]() mutable {
    if (!replay && calls % calls_between_captures == 1) replay = cuda::capture(device, work);
    (replay ? replay : work)();
    ++calls;
  };
}

namespace cuda {
namespace {

/// A tile holds whole sequences if they fit, because a sequence that spans two tiles has its pages read
/// twice.
int64_t queries_per_tile(int64_t group) {
  return group > attention_tile_queries ? attention_tile_queries : attention_tile_queries / group * group;
}

/// Splits a long context across blocks, as in flash-decoding, until each SM has a block. It depends only on
/// shapes, because the step is replayed as a graph.
int64_t count_splits(int64_t blocks, int64_t max_pages, int64_t window) {
  // A shorter context takes less time than the launch that would merge its splits.
  constexpr int64_t min_context_pages = 32;
  // One page for each of an SM's warp schedulers.
  constexpr int64_t min_split_pages = 4;
  const int64_t pages = window > 0 ? std::min(max_pages, divide_up(window, page_tokens)) : max_pages;
  if (pages < min_context_pages) return 1;
  return std::clamp<int64_t>(multiprocessors / std::max<int64_t>(blocks, 1), 1, pages / min_split_pages);
}

}  // namespace

AttentionOutput paged_attention(const Tensor& qkv, AttentionShape heads, const LayerCache& cache,
                                const PageTable& table, int64_t window) {
  const Launcher on(qkv);
  const int64_t sequences = qkv.size(0);
  const int64_t group = heads.num_heads / heads.num_kv_heads;
  const int64_t column_tiles = divide_up(heads.head_dim, attention_tile_columns);
  Grid grid = {divide_up(sequences * group, queries_per_tile(group)), heads.num_kv_heads * column_tiles};
  grid.z = count_splits(grid.x * grid.y, table.pages.size(1), window);

  AttentionOutput whole = {at::empty({sequences, heads.query_width()}, qkv.options()),
                           empty_floats({sequences, heads.num_heads}, qkv)};
  const bool is_split = grid.z > 1;
  const AttentionOutput splits =
      is_split ? AttentionOutput{empty_floats({grid.z, sequences, heads.query_width()}, qkv),
                                 empty_floats({grid.z, sequences, heads.num_heads}, qkv)}
               : AttentionOutput{{}, whole.log_sum_exp};
  dispatch_dtype(qkv, [&]<typename T>(T) {
    on.launch(PagedAttention<T>{.qkv = on(qkv),
                                .cached_keys = on(cache.keys),
                                .cached_values = on(cache.values),
                                .pages = on(table.pages),
                                .prompt_lengths = on(table.prompt_lengths),
                                .positions = on(table.positions),
                                .output = on(is_split ? Tensor() : whole.output),
                                .split_outputs = on(splits.output),
                                .log_sum_exp = on(splits.log_sum_exp),
                                .heads = heads,
                                .sequences = sequences,
                                .max_pages = table.pages.size(1),
                                .window = window,
                                .tile_queries = static_cast<int>(queries_per_tile(group)),
                                .scale = static_cast<float>(heads.score_scale())},
              grid);
    if (!is_split) return;
    on.launch(MergeSplits<T>{.split_outputs = on(splits.output),
                             .split_log_sum_exp = on(splits.log_sum_exp),
                             .output = on(whole.output),
                             .log_sum_exp = on(whole.log_sum_exp),
                             .splits = grid.z,
                             .width = heads.head_dim},
              {sequences * heads.num_heads, column_tiles});
  });
  return whole;
}

SamplerOutput sample(const SamplerInputs& inputs, const SamplingParams& rule) {
  const Launcher on(inputs.logits);
  const int64_t rows = inputs.logits.size(0);
  const bool is_greedy = rule.temperature == 0;
  SamplerOutput sampled = {at::empty({rows}, inputs.logits.options().dtype(at::kLong)),
                           empty_floats({rows}, inputs.logits)};
  on.launch(Sample{.logits = on(inputs.logits),
                   .keys = on(inputs.keys),
                   .positions = on(inputs.positions),
                   .seen = on(rule.repetition_penalty == 1 ? Tensor() : inputs.seen),
                   .tokens = on(sampled.tokens),
                   .log_probs = on(sampled.log_probs),
                   .vocabulary = inputs.logits.size(1),
                   .is_greedy = is_greedy,
                   .temperature = is_greedy ? 1 : rule.temperature,
                   .top_k = rule.top_k,
                   .top_p = rule.top_p,
                   .min_p = rule.min_p,
                   .repetition_penalty = rule.repetition_penalty},
            {rows});
  return sampled;
}

}  // namespace cuda
}  // namespace burnish::ops
