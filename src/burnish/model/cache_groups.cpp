#include "burnish/model/cache_groups.h"

#include <map>

#include "burnish/core/numbers.h"

namespace burnish {

CacheGroups group_caches(std::span<const BlockSizes> blocks) {
  std::map<int64_t, std::vector<size_t>> by_window;
  int64_t layers = 0;
  for (size_t block = 0; block < blocks.size(); ++block) {
    if (blocks[block].cache_bytes == 0) continue;
    by_window[blocks[block].cache_window].push_back(block);
    ++layers;
  }
  const auto places_with = [&](int64_t size) {
    int64_t places = 0;
    for (const auto& [window, members] : by_window) places += round_up(std::ssize(members), size);
    return places;
  };
  int64_t size = layers;
  while (size > 1 && places_with(size) > layers + layers / 10) --size;

  CacheGroups groups{.windows = {}, .places = std::vector<CacheGroups::Place>(blocks.size())};
  std::map<std::pair<int64_t, std::array<int64_t, 2>>, int64_t> buffers;
  for (const auto& [window, members] : by_window) {
    // Neighbours get the same buffer, so a stage of a pipeline needs only about its share of the buffers.
    const int64_t count = divide_up(std::ssize(members), size);
    for (int64_t index = 0; index < std::ssize(members); ++index) {
      const auto buffer =
          buffers.try_emplace({index / count, blocks[members[index]].cache_shape}, std::ssize(buffers)).first;
      groups.places[members[index]] = {std::ssize(groups.windows) + index % count, buffer->second};
    }
    groups.windows.insert(groups.windows.end(), count, window);
  }
  return groups;
}

}  // namespace burnish
