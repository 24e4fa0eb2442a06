#pragma once

#include <ATen/Parallel.h>

#include <atomic>

namespace burnish::sparse {

/// Calls `work(task)` for each task, on whichever thread is free, since slots differ greatly in size. With
/// few `keys` among them all, one thread does them.
template <typename Work>
void for_each_task(int64_t tasks, int64_t keys, const Work& work) {
  constexpr int64_t least_shared_keys = 8192;
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, tasks, keys < least_shared_keys ? tasks : 1, [&](int64_t /*first*/, int64_t /*end*/) {
    for (int64_t task = next++; task < tasks; task = next++) work(task);
  });
}

}  // namespace burnish::sparse
