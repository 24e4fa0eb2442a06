// LibTorch's flash attention for the CPU takes one rectangle of queries and keys. So a packed batch is cut
// into such blocks, and the results of those with the same queries are merged by their log-sum-exps.

#include <cmath>

#include "burnish/ops/cpu/operators.h"
#include "burnish/ops/split_heads.h"

namespace burnish::ops::cpu {
namespace {

struct Span {
  int64_t start = 0;
  int64_t length = 0;
};

/// Every query of a block sees at least one of its keys.
struct Block {
  Span queries;
  Span keys;
  bool is_causal = false;
  Tensor mask;  ///< [queries, keys] float32, added to the scores.
};

Tensor tokens_of(const Tensor& tensor, Span span) {
  return tensor.narrow(2, span.start, span.length);
}

/// Keys or values, repeated for each query head of their group, so that the backward pass has more parallel
/// work.
Tensor for_each_query_head(const Tensor& tensor, Span span, Heads heads) {
  return tokens_of(tensor, span).expand({-1, heads.queries / heads.keys, -1, -1});
}

/// Each segment by itself, then each prefix against all that continues it, which directly follows it.
std::vector<Block> whole_blocks(const std::vector<Segment>& segments) {
  std::vector<Block> blocks;
  std::vector<int64_t> following(segments.size());
  for (int64_t index = std::ssize(segments) - 1; index >= 0; --index) {
    const Segment& segment = segments[index];
    const Span own{segment.start, segment.length};
    blocks.push_back({own, own, /*is_causal=*/true});
    if (following[index] > 0) blocks.push_back({{own.start + own.length, following[index]}, own});
    if (segment.prefix >= 0) following[segment.prefix] += segment.length + following[index];
  }
  return blocks;
}

/// The block in which a run of queries sees `source` through the window, if it does.
std::optional<Block> window_block(const Segment& run, const Segment& source, int64_t window) {
  const int64_t first_key = std::max(source.position, run.position - window + 1);
  const int64_t keys = std::min(source.position + source.length, run.position + run.length) - first_key;
  if (keys <= 0) return std::nullopt;
  const int64_t queries = std::min(run.length, first_key + keys - 1 + window - run.position);
  const int64_t lead = run.position - first_key;
  const Tensor visible = at::ones({queries, keys}, at::kBool).tril_(lead).triu_(lead - window + 1);
  return Block{.queries = {run.start, queries},
               .keys = {source.start + first_key - source.position, keys},
               .mask = at::full({queries, keys}, -INFINITY, at::kFloat).masked_fill_(visible, 0)};
}

/// Visits the blocks. Under a window they are short runs of queries, with only one mask alive at a time.
void for_each_block(const Layout& layout, int64_t window, const std::function<void(const Block&)>& visit) {
  const auto& segments = layout.segments;
  const auto outgrows = [&](const Segment& segment) { return segment.position + segment.length > window; };
  if (window <= 0 || std::none_of(segments.begin(), segments.end(), outgrows)) {
    for (const Block& block : whole_blocks(segments)) visit(block);
    return;
  }
  constexpr int64_t run_tokens = 256;
  for (int64_t index = 0; index < std::ssize(segments); ++index) {
    const Segment& segment = segments[index];
    for (int64_t offset = 0; offset < segment.length; offset += run_tokens) {
      const Segment run{.start = segment.start + offset,
                        .length = std::min(run_tokens, segment.length - offset),
                        .position = segment.position + offset};
      for (int64_t source = index; source >= 0; source = segments[source].prefix) {
        if (const auto block = window_block(run, segments[source], window)) visit(*block);
      }
    }
  }
}

std::optional<Tensor> mask_of(const Block& block) {
  return block.mask.defined() ? std::optional(block.mask) : std::nullopt;
}

}  // namespace

Attended attention(const Tensor& qkv, Heads heads, const Layout& layout, int64_t window) {
  // In float32, so that a block's result is not rounded before it is merged.
  const Tensor wide = qkv.to(at::kFloat);
  const SplitHeads inputs = split_heads(wide, heads);
  const Attended attended = empty_attended(wide, heads);
  const Tensor all_outputs = by_head(attended.output, heads, heads.width);
  const Tensor all_totals = by_head(attended.log_sum_exp, heads, 1);
  for_each_block(layout, window, [&](const Block& block) {
    const auto [part, part_total] = at::_scaled_dot_product_flash_attention_for_cpu(
        tokens_of(inputs.queries, block.queries), for_each_query_head(inputs.keys, block.keys, heads),
        for_each_query_head(inputs.values, block.keys, heads), 0, block.is_causal, mask_of(block));
    const Tensor output = tokens_of(all_outputs, block.queries);
    const Tensor total = tokens_of(all_totals, block.queries);
    // A query's first block is always the one that holds its own key.
    if (block.keys.start + block.keys.length > block.queries.start) {
      output.copy_(part);
      total.copy_(part_total.unsqueeze(3));
    } else {
      output.lerp_(part, (part_total.unsqueeze(3) - total).sigmoid_());
      total.copy_(at::logaddexp(total, part_total.unsqueeze(3)));
    }
  });
  return {attended.output.to(qkv.scalar_type()), attended.log_sum_exp};
}

Tensor attention_backward(const Tensor& output_gradient, const Tensor& qkv, const Attended& attended,
                          Heads heads, const Layout& layout, int64_t window) {
  const SplitHeads inputs = split_heads(qkv.to(at::kFloat), heads);
  const Tensor incoming = by_head(output_gradient.to(at::kFloat), heads, heads.width);
  const Tensor output = by_head(attended.output.to(at::kFloat), heads, heads.width);
  const Tensor totals = by_head(attended.log_sum_exp, heads, 1).squeeze(3);
  const Tensor result = at::zeros_like(qkv, at::kFloat);
  const SplitHeads gradients = split_heads(result, heads);
  const auto over_group = [](const Tensor& tensor) {
    return tensor.size(1) > 1 ? tensor.sum(1, true) : tensor;
  };
  // Given the merged output and log-sum-exp, each block's gradients are its exact share of the whole.
  for_each_block(layout, window, [&](const Block& block) {
    const auto [by_query, by_key, by_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        tokens_of(incoming, block.queries), tokens_of(inputs.queries, block.queries),
        for_each_query_head(inputs.keys, block.keys, heads),
        for_each_query_head(inputs.values, block.keys, heads), tokens_of(output, block.queries),
        tokens_of(totals, block.queries), 0, block.is_causal, mask_of(block));
    tokens_of(gradients.queries, block.queries).add_(by_query);
    tokens_of(gradients.keys, block.keys).add_(over_group(by_key));
    tokens_of(gradients.values, block.keys).add_(over_group(by_value));
  });
  return result.to(qkv.scalar_type());
}

}  // namespace burnish::ops::cpu
