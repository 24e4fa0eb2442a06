#include "burnish/parallel/watchdog.h"

#include "burnish/core/error.h"

namespace burnish {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto heartbeat_interval = 250ms;
// After a transfer has failed, a rank with no heartbeat for this long is taken as the cause.
constexpr auto diagnosis_time = 2s;
constexpr auto barrier_timeout = 3s;
// A rank is dead after this share of the timeout with no heartbeat. The rest lets the others learn of it.
constexpr double dead_after_share = 0.75;

const std::string failure_key = "burnish/failure";
const std::string store_failure = "the rendezvous store, on rank 0's machine, stopped answering";

std::string heartbeat_key(int64_t rank) {
  return fmt::format("burnish/heartbeat/{}", rank);
}

std::string read(c10d::Store& store, const std::string& key) {
  return store.check({key}) ? store.get_to_str(key) : "";
}

c10::intrusive_ptr<c10d::Store> connect(c10d::Store& store, Watchdog::Seconds timeout) {
  auto local = store.clone();
  local->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
  return local;
}

std::string name_ranks(const std::vector<int64_t>& ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace

Watchdog::Watchdog(c10d::Store& store, int64_t rank, int64_t size, Seconds timeout)
    : rank_(rank),
      size_(size),
      timeout_(timeout),
      store_(connect(store, barrier_timeout)),
      thread_([this, local = connect(store, dead_after_share * timeout)](const std::stop_token& stop) {
        try {
          monitor(stop, *local);
        } catch (const std::exception&) {
          record_failure(store_failure);
        }
      }) {}

void Watchdog::monitor(const std::stop_token& stop, c10d::Store& store) {
  const int64_t next = (rank_ + 1) % size_;
  std::string last_heartbeat;
  Clock::time_point heartbeat_time = Clock::now();
  for (int64_t count = 0; !stop.stop_requested(); ++count) {
    std::unique_lock lock(mutex_);
    const std::string local = fmt::format("{} {}", count, operation_);
    lock.unlock();
    store.set(heartbeat_key(rank_), local);
    if (std::string heartbeat = read(store, heartbeat_key(next)); heartbeat != last_heartbeat) {
      last_heartbeat = std::move(heartbeat);
      heartbeat_time = Clock::now();
    } else if (Clock::now() - heartbeat_time > dead_after_share * timeout_) {
      store.compareSet(failure_key, "", fmt::format("rank {} stopped answering", next));
    }
    if (const std::string failure = read(store, failure_key); !failure.empty()) record_failure(failure);
    lock.lock();
    pause_.wait_for(lock, stop, heartbeat_interval, [] { return false; });
  }
}

void Watchdog::set_operation(std::string_view operation) {
  const std::scoped_lock lock(mutex_);
  operation_ = operation;
}

void Watchdog::on_failure(std::function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  callbacks_.push_back(std::move(callback));
}

void Watchdog::record_failure(const std::string& failure) {
  const std::scoped_lock lock(mutex_);
  if (has_failed_) return;
  failure_ = failure;
  for (const auto& callback : callbacks_) callback();
  has_failed_ = true;
}

void Watchdog::report(const std::string& failure) {
  if (has_failed_) return;
  try {
    record_failure(store_->compareSet(failure_key, "", failure));
  } catch (const std::exception&) {
    record_failure(failure);
  }
}

void Watchdog::check(std::string_view operation) const {
  if (!has_failed_) return;
  const std::scoped_lock lock(mutex_);
  fail("Rank {} stops while {}, because {}{}", rank_, operation, failure_,
       failure_.ends_with('.') ? "" : ".");
}

std::vector<std::string> Watchdog::heartbeats() {
  std::vector<std::string> all(size_);
  for (int64_t rank = 0; rank < size_; ++rank) all[rank] = read(*store_, heartbeat_key(rank));
  return all;
}

std::string Watchdog::diagnose(std::string_view operation, std::string_view cause) try {
  const std::vector<std::string> before = heartbeats();
  const Clock::time_point end = Clock::now() + diagnosis_time;
  while (!has_failed_ && Clock::now() < end) std::this_thread::sleep_for(heartbeat_interval / 10);
  const std::vector<std::string> after = heartbeats();
  std::vector<int64_t> silent;
  std::vector<int64_t> busy;
  std::vector<int64_t> elsewhere;
  for (int64_t rank = 0; rank < size_; ++rank) {
    const std::string waits_in = before[rank].substr(before[rank].find(' ') + 1);
    if (after[rank] == before[rank]) silent.push_back(rank);
    if (waits_in != operation) (waits_in.empty() ? busy : elsewhere).push_back(rank);
  }
  if (!silent.empty()) return name_ranks(silent) + " stopped answering";
  if (busy.empty() && elsewhere.empty()) return std::string(cause);
  return fmt::format("{} did not join in {} ({})", name_ranks(busy.empty() ? elsewhere : busy), operation,
                     cause);
} catch (const std::exception&) {
  return store_failure;
}

void Watchdog::fail_with_diagnosis(std::string_view operation, std::string_view cause) {
  if (!has_failed_) report(diagnose(operation, cause));
  check(operation);
  throw std::logic_error("A failure was reported and is not known.");
}

bool Watchdog::try_barrier() try {
  const std::string key = fmt::format("burnish/barrier/{}", barriers_++);
  const Clock::time_point end = Clock::now() + barrier_timeout;
  for (int64_t local = 1; !has_failed_ && Clock::now() < end; local = 0) {
    if (store_->add(key, local) == size_) return true;
    std::this_thread::sleep_for(heartbeat_interval / 50);
  }
  return false;
} catch (const std::exception&) {
  return false;
}

}  // namespace burnish
