#include "burnish/parallel/watch.h"

#include "burnish/core/error.h"

namespace burnish {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto beat = 250ms;
// A rank that has not beaten in this long, after a transfer has failed, is the cause.
constexpr auto telling_silence = 2s;
constexpr auto longest_meeting = 3s;
// Of the timeout. The rest is for the news to travel.
constexpr double fatal_silence_share = 0.75;

const std::string failure_key = "burnish/failure";
const std::string store_failure = "the rendezvous store, on rank 0's machine, stopped answering";

std::string heartbeat_key(int64_t rank) {
  return fmt::format("burnish/heartbeat/{}", rank);
}

std::string read(c10d::Store& store, const std::string& key) {
  return store.check({key}) ? store.get_to_str(key) : "";
}

c10::intrusive_ptr<c10d::Store> connect(c10d::Store& store, Watch::Seconds timeout) {
  auto own = store.clone();
  own->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
  return own;
}

std::string name_ranks(const std::vector<int64_t>& ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace

Watch::Watch(c10d::Store& store, int64_t rank, int64_t size, Seconds timeout)
    : rank_(rank),
      size_(size),
      timeout_(timeout),
      store_(connect(store, longest_meeting)),
      thread_([this, own = connect(store, fatal_silence_share * timeout)](const std::stop_token& stop) {
        try {
          listen(stop, *own);
        } catch (const std::exception&) {
          learn(store_failure);
        }
      }) {}

void Watch::listen(const std::stop_token& stop, c10d::Store& store) {
  const int64_t next = (rank_ + 1) % size_;
  std::string last_heard;
  Clock::time_point heard_at = Clock::now();
  for (int64_t count = 0; !stop.stop_requested(); ++count) {
    std::unique_lock lock(mutex_);
    const std::string own = fmt::format("{} {}", count, operation_);
    lock.unlock();
    store.set(heartbeat_key(rank_), own);
    if (std::string heard = read(store, heartbeat_key(next)); heard != last_heard) {
      last_heard = std::move(heard);
      heard_at = Clock::now();
    } else if (Clock::now() - heard_at > fatal_silence_share * timeout_) {
      store.compareSet(failure_key, "", fmt::format("rank {} stopped answering", next));
    }
    if (const std::string failure = read(store, failure_key); !failure.empty()) learn(failure);
    lock.lock();
    pause_.wait_for(lock, stop, beat, [] { return false; });
  }
}

void Watch::set_operation(std::string_view operation) {
  const std::scoped_lock lock(mutex_);
  operation_ = operation;
}

void Watch::on_failure(std::function<void()> reaction) {
  const std::scoped_lock lock(mutex_);
  reactions_.push_back(std::move(reaction));
}

void Watch::learn(const std::string& failure) {
  const std::scoped_lock lock(mutex_);
  if (has_failed_) return;
  failure_ = failure;
  for (const auto& react : reactions_) react();
  has_failed_ = true;
}

void Watch::report(const std::string& failure) {
  if (has_failed_) return;
  try {
    learn(store_->compareSet(failure_key, "", failure));
  } catch (const std::exception&) {
    learn(failure);
  }
}

void Watch::check(std::string_view operation) const {
  if (!has_failed_) return;
  const std::scoped_lock lock(mutex_);
  fail("Rank {} stops while {}, because {}{}", rank_, operation, failure_,
       failure_.ends_with('.') ? "" : ".");
}

std::vector<std::string> Watch::heartbeats() {
  std::vector<std::string> all(size_);
  for (int64_t rank = 0; rank < size_; ++rank) all[rank] = read(*store_, heartbeat_key(rank));
  return all;
}

std::string Watch::find_culprit(std::string_view operation, std::string_view cause) try {
  const std::vector<std::string> before = heartbeats();
  const Clock::time_point end = Clock::now() + telling_silence;
  while (!has_failed_ && Clock::now() < end) std::this_thread::sleep_for(beat / 10);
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

void Watch::blame(std::string_view operation, std::string_view cause) {
  if (!has_failed_) report(find_culprit(operation, cause));
  check(operation);
  throw std::logic_error("A failure was reported and is not known.");
}

bool Watch::do_all_come() try {
  const std::string key = fmt::format("burnish/meeting/{}", meetings_++);
  const Clock::time_point end = Clock::now() + longest_meeting;
  for (int64_t own = 1; !has_failed_ && Clock::now() < end; own = 0) {
    if (store_->add(key, own) == size_) return true;
    std::this_thread::sleep_for(beat / 50);
  }
  return false;
} catch (const std::exception&) {
  return false;
}

}  // namespace burnish
