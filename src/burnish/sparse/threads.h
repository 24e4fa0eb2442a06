#pragma once

#include <ATen/Parallel.h>
#include <c10/core/thread_pool.h>

#include <atomic>
#include <future>
#include <optional>

namespace burnish::sparse {

/// Calls `work(task)` for each task. Scheduling is dynamic, because slots differ greatly in size. If the
/// tasks have few `keys` in total, they run on one thread.
template <typename Work>
void for_each_task(int64_t tasks, int64_t keys, const Work& work) {
  constexpr int64_t min_parallel_keys = 8192;
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, tasks, keys < min_parallel_keys ? tasks : 1, [&](int64_t /*first*/, int64_t /*end*/) {
    for (int64_t task = next++; task < tasks; task = next++) work(task);
  });
}

/// A background thread that runs jobs in order. A new thread for each job would rotate through malloc's
/// arenas, and each arena would retain its peak memory.
class BackgroundThread {
 public:
  ~BackgroundThread() {
    if (thread_) thread_->waitWorkComplete();
  }

  template <typename Job>
  auto start(Job job) {
    const auto task = std::make_shared<std::packaged_task<decltype(job())()>>(std::move(job));
    auto result = task->get_future();
    if (!thread_) thread_.emplace(1);
    thread_->run([task] { (*task)(); });
    return result;
  }

 private:
  std::optional<c10::ThreadPool> thread_;
};

}  // namespace burnish::sparse
