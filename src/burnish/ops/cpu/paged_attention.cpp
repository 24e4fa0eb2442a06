#include "burnish/core/error.h"
#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"
#include "burnish/ops/split_heads.h"

namespace burnish::ops::cpu {
namespace {

void require_within_page_table(const PagedArguments& task, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t position = task.positions[row];
    const int64_t prompt = task.prompt_lengths[row];
    const int64_t entry = position < prompt ? position : position - prompt + round_up(prompt, page_tokens);
    require(position >= 0 && prompt >= 0 && entry < task.max_pages * page_tokens,
            "Position {}, after a prompt of {} tokens, is not within the {} listed pages.", position, prompt,
            task.max_pages);
  }
}

}  // namespace

AttentionOutput paged_attention(const Tensor& qkv, AttentionShape heads, const LayerCache& cache,
                                const PageTable& table, int64_t window) {
  AttentionOutput attended = empty_attention_output(qkv, heads);
  const PagedArguments task{.heads = heads,
                            .scale = static_cast<float>(heads.score_scale()),
                            .window = window,
                            .max_pages = table.pages.size(1),
                            .qkv = array(qkv),
                            .keys = array(cache.keys),
                            .values = array(cache.values),
                            .pages = pointer<int64_t>(table.pages),
                            .prompt_lengths = pointer<int64_t>(table.prompt_lengths),
                            .positions = pointer<int64_t>(table.positions),
                            .output = array(attended.output),
                            .log_sum_exp = pointer(attended.log_sum_exp)};
  const int64_t rows = qkv.size(0);
  require_within("A page", table.pages, cache.keys.size(0));
  require_within_page_table(task, rows);

  // Each thread gets a range of (key head, row) pairs, and processes it a few rows at a time.
  constexpr int64_t rows_per_call = 8;
  const int64_t per_row =
      heads.num_heads / heads.num_kv_heads * (2 * heads.head_dim + task.max_pages * page_tokens);
  for_rows(heads.num_kv_heads * rows, per_row * heads.head_dim, [&](Range pairs) {
    auto* buffer = static_cast<float*>(scratch(page_tokens * heads.head_dim + rows_per_call * per_row));
    for (int64_t pair = pairs.first; pair < pairs.last;) {
      const int64_t row = pair % rows;
      const int64_t count = std::min({rows_per_call - row % rows_per_call, rows - row, pairs.last - pair});
      kernels().paged_attention(task, {row, row + count}, pair / rows, buffer);
      pair += count;
    }
  });
  return attended;
}

}  // namespace burnish::ops::cpu
