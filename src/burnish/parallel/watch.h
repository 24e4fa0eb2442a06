#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace burnish {

/// Tells a rank that is slow from one that is gone, which a collective cannot. A thread writes this rank's
/// heartbeat to the launch's store, listens to the next rank's, and hears of the first failure anywhere.
class Watch {
 public:
  using Seconds = std::chrono::duration<double>;

  Watch(c10d::Store& store, int64_t rank, int64_t size, Seconds timeout);

  Seconds timeout() const { return timeout_; }

  /// What this rank is waiting in, or nothing while it works.
  void set_operation(std::string_view operation);

  /// Runs once if a failure becomes known, perhaps on the watch's thread.
  void on_failure(std::function<void()> reaction);

  bool has_failed() const { return has_failed_; }

  /// Tells all ranks, unless a failure is known already.
  void report(const std::string& failure);

  /// Throws if a failure is known, naming it and the operation that it cuts short.
  void check(std::string_view operation) const;

  /// Finds which rank made an operation fail or run out of time, reports it and throws.
  [[noreturn]] void blame(std::string_view operation, std::string_view cause);

  /// Whether every rank calls this within a few seconds.
  bool do_all_come();

 private:
  void listen(const std::stop_token& stop, c10d::Store& store);
  void learn(const std::string& failure);
  std::string find_culprit(std::string_view operation, std::string_view cause);
  std::vector<std::string> heartbeats();

  int64_t rank_;
  int64_t size_;
  Seconds timeout_;
  c10::intrusive_ptr<c10d::Store> store_;  ///< The calling thread's own connection.
  int64_t meetings_ = 0;

  mutable std::mutex mutex_;
  std::string operation_;
  std::string failure_;
  std::vector<std::function<void()>> reactions_;
  std::atomic<bool> has_failed_ = false;
  std::condition_variable_any pause_;
  std::jthread thread_;
};

}  // namespace burnish
