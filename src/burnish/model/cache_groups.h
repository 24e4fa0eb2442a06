#pragma once

#include <span>
#include <vector>

#include "burnish/model/block.h"

namespace burnish {

/// How the layers share the pages of the KV cache, as in vLLM's hybrid cache. Layers with the same window
/// form groups of equal size, and each group has its own page table. The nth layers of all groups share one
/// buffer if their heads have one shape, so any page can serve any group, and a group with a window holds
/// only the pages that its window reaches.
struct CacheGroups {
  struct Place {
    int64_t group = 0;
    int64_t buffer = -1;  ///< -1 for a block with no cache.
  };

  std::vector<int64_t> windows{0};  ///< For each group. 0 means none.
  std::vector<Place> places;        ///< For each block.
};

/// Makes as few groups as it can while it leaves at most a tenth of their places unused.
CacheGroups group_caches(std::span<const BlockSizes> blocks);

}  // namespace burnish
