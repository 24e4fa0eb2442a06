#include "burnish/ops/paged_attention.h"
#include "cuda/compare.h"

namespace burnish::ops {
namespace {

/// Consecutive segments, from each one's length and prefix.
std::vector<Segment> tiled(const std::vector<std::pair<int64_t, int64_t>>& parts) {
  std::vector<Segment> segments;
  int64_t start = 0;
  for (const auto& [length, prefix] : parts) {
    segments.push_back(
        {start, length, prefix, prefix < 0 ? 0 : segments[prefix].position + segments[prefix].length});
    start += length;
  }
  return segments;
}

TEST_P(CudaTest, PackedAttentionMatchesInBothDirections) {
  const std::vector<std::vector<Segment>> batches = {
      {},
      tiled({{1, -1}}),
      tiled({{1, -1}, {1, 0}, {1, 0}}),
      tiled({{5, -1}, {35, -1}}),
      tiled({{3, -1}, {7, -1}, {4, 1}, {2, 2}, {6, 2}, {1, 1}, {2, -1}, {9, 6}})};
  for (const std::vector<Segment>& segments : batches) {
    const int64_t tokens = segments.empty() ? 0 : segments.back().start + segments.back().length;
    for (const AttentionShape heads : {AttentionShape{2, 2, 8}, {6, 2, 10}, {4, 1, 16}}) {
      const Tensor qkv = random({tokens, heads.qkv_width()});
      const Tensor gradient = random({tokens, heads.query_width()});
      for (const int64_t window : {0, 1, 6, 100}) {
        expect_plain_results(
            [&](Backend backend) {
              const Layout layout = make_layout(backend, segments, test_device());
              const AttentionOutput attended = attention(backend, qkv, heads, layout, window);
              return std::vector{attended.output, attended.log_sum_exp,
                                 attention_backward(backend, gradient, qkv, attended, heads, layout, window)};
            },
            /*roundings=*/2);
      }
    }
  }
}

/// A prompt's length, and how many tokens each of its samples has after it.
struct Group {
  int64_t prompt;
  std::vector<int64_t> samples;
};

/// A cache in shuffled pages that holds NaN in every slot that was not written.
struct Decoding {
  Tensor qkv;
  LayerCache cache;
  PageTable table;

  Decoding(AttentionShape heads, at::ScalarType dtype, const std::vector<Group>& groups, int64_t most_pages) {
    const int64_t pool = 80 + most_pages;
    const Tensor caches = at::full({2, pool, heads.num_kv_heads, page_tokens, heads.head_dim}, NAN, dtype);
    std::vector<int64_t> unused = to_vector<int64_t>(at::randperm(pool, at::kLong));
    const auto write = [&](std::vector<int64_t> listed, int64_t tokens) {
      for (; tokens > 0; tokens -= page_tokens) {
        listed.push_back(unused.back());
        unused.pop_back();
        caches.select(1, listed.back()).slice(2, 0, tokens).normal_();
      }
      return listed;
    };

    std::vector<int64_t> pages, prompts, positions;
    for (const Group& group : groups) {
      const std::vector<int64_t> prompt_pages = write({}, group.prompt);
      for (const int64_t own : group.samples) {
        std::vector<int64_t> listed = write(prompt_pages, own);
        listed.resize(most_pages, unused.front());
        pages.insert(pages.end(), listed.begin(), listed.end());
        prompts.push_back(group.prompt);
        positions.push_back(group.prompt + own - 1);
      }
    }
    qkv = random_floats({std::ssize(prompts), heads.qkv_width()}).to(dtype);
    cache = {on_device(caches[0]), on_device(caches[1])};
    table = {on_device(to_tensor(pages)).view({-1, most_pages}), on_device(to_tensor(prompts)),
             on_device(to_tensor(positions))};
  }

  std::vector<Tensor> attend(Backend backend, AttentionShape heads, int64_t window) const {
    const AttentionOutput attended = paged_attention(backend, qkv, heads, cache, table, window);
    return {attended.output, attended.log_sum_exp};
  }
};

TEST_P(CudaTest, PagedAttentionMatchesForAnyHeads) {
  for (const AttentionShape heads :
       {AttentionShape{2, 2, 2}, {3, 1, 10}, {14, 2, 64}, {4, 1, 130}, {19, 1, 8}, {1, 1, 256}}) {
    const Decoding decoding(heads, GetParam(), {{21, {1, 17, 16}}, {1, {0}}, {32, {5, 1}}, {0, {3}}}, 4);
    for (const int64_t window : {0, 1, 19}) {
      expect_plain_results([&](Backend backend) { return decoding.attend(backend, heads, window); });
    }
  }
}

TEST_P(CudaTest, PagedAttentionMatchesOverManyPagesSplitOrNot) {
  const AttentionShape heads = {4, 2, 8};
  for (const int64_t most_pages : {31, 32, 70}) {
    const Decoding decoding(heads, GetParam(), {{300, {170, 2}}, {5, {1}}}, most_pages);
    for (const int64_t window : {0, 200}) {
      expect_plain_results([&](Backend backend) { return decoding.attend(backend, heads, window); });
    }
  }
}

TEST_P(CudaTest, PagedAttentionMatchesOverMoreSplitsThanTheMergeHasGroups) {
  // These have 132 and 22 splits without a window, and 8 with the longer one.
  for (const auto& [shape, pages] :
       std::vector<std::pair<AttentionShape, int64_t>>{{{2, 1, 8}, 530}, {{6, 3, 66}, 90}}) {
    const AttentionShape heads = shape;
    const Decoding decoding(heads, GetParam(), {{(pages - 20) * page_tokens + 5, {290, 1}}, {7, {2}}}, pages);
    for (const int64_t window : {0, 40, 515}) {
      expect_plain_results([&](Backend backend) { return decoding.attend(backend, heads, window); });
    }
  }
}

TEST_P(CudaTest, PagedAttentionKeepsOneSequencesNanFromItsNeighbours) {
  const AttentionShape heads = {2, 1, 8};
  const Decoding decoding(heads, GetParam(), {{20, {3, 4, 5}}}, 3);
  const Tensor before = decoding.attend(Backend::cuda, heads, 0)[0];
  decoding.cache.values[decoding.table.pages[1][2].item<int64_t>()].fill_(NAN);
  const Tensor after = decoding.attend(Backend::cuda, heads, 0)[0];
  EXPECT_TRUE(after[1].isnan().all().item<bool>());
  EXPECT_TRUE(after[0].equal(before[0]) && after[2].equal(before[2]));
}

}  // namespace
}  // namespace burnish::ops
