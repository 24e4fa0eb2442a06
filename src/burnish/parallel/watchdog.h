#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace burnish {

/// Distinguishes a slow rank from a dead one, which a collective cannot do. A thread writes this rank's
/// heartbeat to the rendezvous store, checks the next rank's heartbeat, and polls for a failure that any rank
/// has reported.
class Watchdog {
 public:
  using Seconds = std::chrono::duration<double>;

  Watchdog(c10d::Store& store, int64_t rank, int64_t size, Seconds timeout);

  Seconds timeout() const { return timeout_; }

  /// Sets the collective that this rank is waiting in. It is empty while the rank computes.
  void set_operation(std::string_view operation);

  /// Registers a callback for the first failure. It may run on the watchdog's thread.
  void on_failure(std::function<void()> callback);

  bool has_failed() const { return has_failed_; }

  /// Reports a failure to all ranks, unless one is known already.
  void report(const std::string& failure);

  /// Throws if a failure is known, naming it and the operation that it interrupts.
  void check(std::string_view operation) const;

  /// Finds the rank that made an operation fail or time out, reports it, and throws.
  [[noreturn]] void fail_with_diagnosis(std::string_view operation, std::string_view cause);

  /// A barrier through the store. Returns whether every rank arrived within a few seconds.
  bool try_barrier();

 private:
  void monitor(const std::stop_token& stop, c10d::Store& store);
  void record_failure(const std::string& failure);
  std::string diagnose(std::string_view operation, std::string_view cause);
  std::vector<std::string> heartbeats();

  int64_t rank_;
  int64_t size_;
  Seconds timeout_;
  c10::intrusive_ptr<c10d::Store> store_;  ///< The calling thread's own connection.
  int64_t barriers_ = 0;

  mutable std::mutex mutex_;
  std::string operation_;
  std::string failure_;
  std::vector<std::function<void()>> callbacks_;
  std::atomic<bool> has_failed_ = false;
  std::condition_variable_any pause_;
  std::jthread thread_;
};

}  // namespace burnish
