#pragma once

#include <c10/core/thread_pool.h>

#include <future>
#include <optional>

namespace burnish::sparse {

/// One thread that does jobs in turn. A thread for each job would take the allocator's arenas in rotation,
/// and each of those keeps as much as was ever freed in it.
class Worker {
 public:
  ~Worker() {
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
