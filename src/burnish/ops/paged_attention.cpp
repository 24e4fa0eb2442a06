#include "burnish/ops/paged_attention.h"

#include <cmath>

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {
namespace {

/// [sequences, 1, entries] bool: the entries of the listed pages that each sequence does not attend to.
Tensor hidden_entries(const PageTable& table, int64_t window) {
  const Tensor entries = at::arange(table.pages.size(1) * page_tokens, table.pages.options());
  const Tensor prompt = table.prompt_lengths.view({-1, 1, 1});
  const Tensor gap = (-prompt) % page_tokens;
  const Tensor is_own = entries >= prompt + gap;
  const Tensor distance = table.positions.view({-1, 1, 1}) - (entries - gap * is_own);
  const Tensor hidden = ((entries >= prompt) & ~is_own) | (distance < 0);
  return window > 0 ? hidden | (distance >= window) : hidden;
}

/// [sequences, heads.keys, entries, heads.width] float32, with zeros for hidden entries, which may hold NaN.
Tensor listed_entries(const Tensor& cache, const PageTable& table, const Tensor& hidden) {
  return cache.index({table.pages})
      .transpose(1, 2)
      .flatten(2, 3)
      .to(at::kFloat)
      .masked_fill(hidden.unsqueeze(3), 0);
}

}  // namespace

Attended paged_attention(const Tensor& qkv, Heads heads, const LayerCache& cache, const PageTable& table,
                         int64_t window) {
  const Tensor hidden = hidden_entries(table, window);
  const Tensor queries = qkv.narrow(1, 0, heads.query_width())
                             .view({qkv.size(0), heads.keys, heads.queries / heads.keys, heads.width})
                             .to(at::kFloat);
  const Tensor scores =
      (queries.matmul(listed_entries(cache.keys, table, hidden).mT()) / std::sqrt(heads.width))
          .masked_fill_(hidden.unsqueeze(2), -INFINITY);
  const Tensor output = scores.softmax(3).matmul(listed_entries(cache.values, table, hidden));
  return {output.flatten(1).to(qkv.scalar_type()), scores.logsumexp(3).flatten(1)};
}

}  // namespace plain

Attended paged_attention(Backend backend, const Tensor& qkv, Heads heads, const LayerCache& cache,
                         const PageTable& table, int64_t window) {
  expect_qkv(qkv, heads);
  expect_cache(cache, heads, qkv.scalar_type());
  expect("The page table", table.pages, {qkv.size(0), table.pages.size(1)}, at::kLong);
  expect("The prompt lengths", table.prompt_lengths, {qkv.size(0)}, at::kLong);
  expect("The positions", table.positions, {qkv.size(0)}, at::kLong);
  return pick(backend, plain::paged_attention, cpu::paged_attention, cuda::paged_attention)(qkv, heads, cache,
                                                                                            table, window);
}

}  // namespace burnish::ops
