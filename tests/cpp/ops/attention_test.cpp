#include <cmath>

#include "burnish/ops/paged_attention.h"
#include "ops/each_backend.h"

namespace burnish::ops {
namespace {

constexpr AttentionShape test_heads{4, 2, 10};

/// A random forest of segments, in depth-first order.
std::vector<Segment> random_segments(const RandomInputs& random, int64_t count, int64_t longest) {
  const auto below = [&](int64_t limit) { return random.shuffled(limit)[0].item<int64_t>(); };
  std::vector<Segment> segments;
  for (int64_t index = 0, start = 0; index < count; ++index) {
    int64_t prefix = index - 1;
    while (prefix >= 0 && below(2) == 0) prefix = segments[prefix].prefix;
    const int64_t position = prefix < 0 ? 0 : segments[prefix].position + segments[prefix].length;
    segments.push_back({start, 1 + below(longest), prefix, position});
    start += segments.back().length;
  }
  return segments;
}

/// Attention over the whole batch under one mask, made by walking back from each token.
Tensor dense_attention(const Tensor& qkv, const std::vector<Segment>& segments, int64_t window) {
  std::vector<int64_t> previous;
  for (const Segment& segment : segments) {
    previous.push_back(
        segment.prefix < 0 ? -1 : segments[segment.prefix].start + segments[segment.prefix].length - 1);
    for (int64_t offset = 1; offset < segment.length; ++offset)
      previous.push_back(segment.start + offset - 1);
  }
  const int64_t tokens = qkv.size(0);
  std::vector<float> mask(tokens * tokens, -INFINITY);
  for (int64_t query = 0; query < tokens; ++query) {
    for (int64_t key = query, seen = 0; key >= 0 && (window == 0 || seen < window);
         key = previous[key], ++seen) {
      mask[query * tokens + key] = 0;
    }
  }
  const auto parts = qkv.view({tokens, -1, test_heads.head_dim}).transpose(0, 1).split_with_sizes({4, 2, 2});
  const Tensor scores =
      parts[0].matmul(parts[1].repeat_interleave(2, 0).mT()) / std::sqrt(test_heads.head_dim);
  const Tensor probabilities = (scores + to_tensor(mask, qkv.device()).view({tokens, tokens})).softmax(2);
  return probabilities.matmul(parts[2].repeat_interleave(2, 0)).transpose(0, 1).flatten(1);
}

using Attention = EachBackend;

TEST_P(Attention, ContinuesFromCachedKeysAndValues) {
  const Tensor qkv = random.floats({90, test_heads.qkv_width()});
  const Tensor past =
      at::cat({qkv.slice(0, 0, 33), qkv.slice(0, 50, 51)}).slice(1, test_heads.query_width()).contiguous();
  const auto new_rows = [](const Tensor& rows) {
    return at::cat({rows.slice(0, 33, 50), rows.slice(0, 51)});
  };
  for (const int64_t window : {0, 5}) {
    const Tensor expected = dense_attention(qkv, {{0, 50}, {50, 40}}, window);
    const Layout layout = make_layout(backend, {{0, 17, -1, 33}, {17, 39, -1, 1}}, device);
    EXPECT_TRUE(agree(attention(backend, new_rows(qkv), test_heads, layout, window, past).output,
                      new_rows(expected)));
  }
}

TEST_P(Attention, EqualsAutogradThroughADenseMask) {
  const std::vector<std::array<int64_t, 3>> cases{{12, 3, 0},    {12, 3, 1},  {9, 40, 0},   {9, 40, 17},
                                                  {9, 40, 1000}, {4, 400, 0}, {4, 600, 300}};
  for (const auto& [count, longest, window] : cases) {
    const Layout layout = make_layout(backend, random_segments(random, count, longest), device);
    const Segment& last = layout.segments.back();
    const Tensor qkv = leaf(random.floats({last.start + last.length, test_heads.qkv_width()}));
    const Tensor expected = dense_attention(qkv, layout.segments, window);
    const Tensor output_gradient = random.floats(expected.sizes());
    expected.backward(output_gradient);

    const AttentionOutput attended = attention(backend, qkv.detach(), test_heads, layout, window);
    EXPECT_TRUE(agree(attended.output, expected)) << longest << ", " << window;
    EXPECT_TRUE(agree(
        attention_backward(backend, output_gradient, qkv.detach(), attended, test_heads, layout, window),
        qkv.grad()))
        << longest << ", " << window;
  }
}

TEST_P(Attention, FromACacheFullOfNanEqualsAttentionRecomputed) {
  constexpr int64_t tokens = 50;
  const Tensor qkv = random.floats({tokens, test_heads.qkv_width()});
  const Tensor positions = at::arange(tokens, device);
  for (const int64_t prompt : {1, 16, 21}) {
    const Tensor pages = random.shuffled(6);
    const Tensor entries = positions + (positions >= prompt) * (-prompt & (page_tokens - 1));
    const Tensor slots =
        pages.index({at::floor_divide(entries, page_tokens)}) * page_tokens + entries % page_tokens;
    const Tensor unwritten =
        at::full({2, 6, test_heads.num_kv_heads, page_tokens, test_heads.head_dim}, NAN, device);
    const LayerCache cache{unwritten[0], unwritten[1]};
    rope_and_store(backend, qkv, test_heads, {}, cache, slots);
    const PageTable table{pages.repeat({tokens, 1}), at::full_like(positions, prompt), positions};
    for (const int64_t window : {0, 7, 20}) {
      const AttentionOutput cached = paged_attention(backend, qkv, test_heads, cache, table, window);
      const AttentionOutput recomputed =
          attention(backend, qkv, test_heads, make_layout(backend, {{.length = tokens}}, device), window);
      EXPECT_TRUE(agree(cached.output, recomputed.output));
      EXPECT_TRUE(agree(cached.log_sum_exp, recomputed.log_sum_exp));
    }
  }
}

TEST_P(Attention, RefusesSegmentsThatDoNotTileDepthFirst) {
  EXPECT_THROW(make_layout(backend, {{0, 2}, {3, 2}}, device), Error);
  EXPECT_THROW(make_layout(backend, {{0, 2}, {2, 2, 0, 1}}, device), Error);
  EXPECT_THROW(make_layout(backend, {{0, 2}, {2, 2}, {4, 2, 0, 2}}, device), Error);
}

INSTANTIATE_TEST_SUITE_P(, Attention, both_backends(), backend_name);

}  // namespace
}  // namespace burnish::ops
