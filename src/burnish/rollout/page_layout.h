#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace burnish {

/// A sequence's row of the page table, for each of the cache's groups.
using PageLists = std::vector<std::vector<int64_t>>;

/// Divides the pages of a prompt or of a completion among the cache's groups. A group with a window needs
/// only a prompt's last pages, and reuses a completion's pages in a ring.
class PageLayout {
 public:
  /// Takes each group's window, or 0 if it has none.
  explicit PageLayout(const std::vector<int64_t>& windows = {0});

  /// The pages that all groups together need for a prompt or a completion of this length.
  int64_t pages_for(int64_t tokens) const;

  /// The most pages that a prompt and a completion need if their row of the page table has this width.
  int64_t pages_for_any_split(int64_t table_width) const;

  /// The prompt's entries, then the completion's. Those that no window reaches any more may be page 0.
  PageLists lists(std::span<const int64_t> prompt_pages, int64_t prompt_tokens,
                  std::span<const int64_t> own_pages, int64_t own_tokens) const;

 private:
  std::vector<int64_t> max_pages_;  ///< For each group.
};

}  // namespace burnish
