#include "burnish/ops/paged_attention.h"

#include <cmath>

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {
namespace {

/// Returns a [sequences, 1, entries] bool mask of the cache entries that each sequence does not attend to.
Tensor masked_entries(const PageTable& table, int64_t window) {
  const Tensor entries = at::arange(table.pages.size(1) * page_tokens, table.pages.options());
  const Tensor prompt = table.prompt_lengths.view({-1, 1, 1});
  const Tensor gap = (-prompt) % page_tokens;
  const Tensor is_own = entries >= prompt + gap;
  const Tensor distance = table.positions.view({-1, 1, 1}) - (entries - gap * is_own);
  const Tensor masked = ((entries >= prompt) & ~is_own) | (distance < 0);
  return window > 0 ? masked | (distance >= window) : masked;
}

/// Gathers [sequences, heads.num_kv_heads, entries, heads.head_dim] float32 from the cache. Masked entries
/// may hold NaN, so they are replaced by zeros.
Tensor gather_pages(const Tensor& cache, const PageTable& table, const Tensor& masked) {
  return cache.index({table.pages})
      .transpose(1, 2)
      .flatten(2, 3)
      .to(at::kFloat)
      .masked_fill(masked.unsqueeze(3), 0);
}

}  // namespace

AttentionOutput paged_attention(const Tensor& qkv, AttentionShape heads, const LayerCache& cache,
                                const PageTable& table, int64_t window) {
  const Tensor masked = masked_entries(table, window);
  const Tensor queries =
      qkv.narrow(1, 0, heads.query_width())
          .view({qkv.size(0), heads.num_kv_heads, heads.num_heads / heads.num_kv_heads, heads.head_dim})
          .to(at::kFloat);
  const Tensor scores = (queries.matmul(gather_pages(cache.keys, table, masked).mT()) * heads.score_scale())
                            .masked_fill_(masked.unsqueeze(2), -INFINITY);
  const Tensor output = scores.softmax(3).matmul(gather_pages(cache.values, table, masked));
  return {output.flatten(1).to(qkv.scalar_type()), scores.logsumexp(3).flatten(1)};
}

}  // namespace plain

AttentionOutput paged_attention(Backend backend, const Tensor& qkv, AttentionShape heads,
                                const LayerCache& cache, const PageTable& table, int64_t window) {
  check_qkv(qkv, heads);
  check_cache(cache, heads, qkv.scalar_type());
  check_tensor("The page table", table.pages, {qkv.size(0), table.pages.size(1)}, at::kLong);
  check_tensor("The prompt lengths", table.prompt_lengths, {qkv.size(0)}, at::kLong);
  check_tensor("The positions", table.positions, {qkv.size(0)}, at::kLong);
  return dispatch(backend, plain::paged_attention, cpu::paged_attention, cuda::paged_attention)(
      qkv, heads, cache, table, window);
}

}  // namespace burnish::ops
