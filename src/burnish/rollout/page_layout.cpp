#include "burnish/rollout/page_layout.h"

#include <algorithm>

#include "burnish/core/numbers.h"
#include "burnish/ops/heads.h"

namespace burnish {

PageLayout::PageLayout(const std::vector<int64_t>& windows) {
  for (const int64_t window : windows)
    max_pages_.push_back(window > 0 ? divide_up(window - 1, ops::page_tokens) + 1 : INT32_MAX);
}

int64_t PageLayout::pages_for(int64_t tokens) const {
  int64_t pages = 0;
  for (const int64_t most : max_pages_) pages += std::min(divide_up(tokens, ops::page_tokens), most);
  return pages;
}

int64_t PageLayout::pages_for_any_split(int64_t table_width) const {
  int64_t pages = 0;
  for (const int64_t most : max_pages_) pages += std::min(table_width, 2 * most);
  return pages;
}

PageLists PageLayout::lists(std::span<const int64_t> prompt_pages, int64_t prompt_tokens,
                            std::span<const int64_t> own_pages, int64_t own_tokens) const {
  const int64_t shared = prompt_pages.empty() ? 0 : divide_up(prompt_tokens, ops::page_tokens);
  const int64_t own = divide_up(own_tokens, ops::page_tokens);
  PageLists lists(max_pages_.size(), std::vector<int64_t>(shared + own));
  auto page = prompt_pages.begin();
  for (size_t group = 0; group < lists.size(); ++group) {
    for (int64_t index = std::max<int64_t>(shared - max_pages_[group], 0); index < shared; ++index)
      lists[group][index] = *page++;
  }
  // A completion's pages are dealt to the groups in turn, so that each keeps its own as more are added.
  page = own_pages.begin();
  for (int64_t index = 0; index < own; ++index) {
    for (size_t group = 0; group < lists.size(); ++group) {
      const int64_t ring = max_pages_[group];
      lists[group][shared + index] = index < ring ? *page++ : lists[group][shared + index - ring];
    }
  }
  return lists;
}

}  // namespace burnish
