#include "burnish/parallel/world.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "burnish/core/error.h"
#include "burnish/core/memory.h"
#include "burnish/parallel/watchdog.h"

namespace burnish {
namespace {

/// The worst status of any rank decides what all of them do.
enum Status : int64_t { success, out_of_memory, failure };

struct Report {
  Status status = success;
  std::string message;
};

/// Removes the stack trace that pybind11 appends to a Python exception's message.
std::string without_stack_trace(const std::string& message) {
  return message.substr(0, message.find("\n\nAt:\n"));
}

Report report_of(const std::exception_ptr& thrown) try {
  if (thrown) std::rethrow_exception(thrown);
  return {};
} catch (const std::exception& error) {
  return {is_out_of_memory(error) ? out_of_memory : failure, without_stack_trace(error.what())};
}

std::shared_ptr<Watchdog> make_watchdog(const World::Launch& launch) {
  const auto group = c10d::resolve_process_group(launch.control_group);
  return std::make_shared<Watchdog>(*group->getStore(), group->getRank(), group->getSize(),
                                    Watchdog::Seconds(launch.timeout));
}

}  // namespace

World::World(const Launch& launch)
    : watchdog_(make_watchdog(launch)),
      all_(launch.group, watchdog_),
      control_group_(launch.control_group, watchdog_),
      ranks_on_machine_(launch.ranks_on_machine) {}

void World::run_synchronized(std::string_view operation, const std::function<void()>& work) const {
  if (size() == 1) return work();
  *is_error_shared_ = false;
  std::exception_ptr thrown;
  try {
    work();
  } catch (const std::exception&) {
    if (*is_error_shared_ || has_failed()) throw;
    thrown = std::current_exception();
  }
  try {
    exchange_status(operation, thrown);
  } catch (const std::exception&) {
    // A rank's own error is more useful than the news that the others timed out on it.
    if (thrown && has_failed()) std::rethrow_exception(thrown);
    throw;
  }
}

void World::exchange_status(std::string_view operation, const std::exception_ptr& thrown) const {
  const Report local = report_of(thrown);
  const int64_t worst =
      control_group_.reduce<int64_t>({local.status}, operation, Reduction::max, Timeout::while_alive).front();
  *is_error_shared_ = worst != success;
  if (worst == success) return;
  const std::vector<std::string> messages =
      control_group_.gather(local.status == worst ? ":" + local.message : "", operation);
  if (local.status == worst) std::rethrow_exception(thrown);
  const auto first =
      std::find_if(messages.begin(), messages.end(), [](const auto& one) { return !one.empty(); });
  const std::string message =
      fmt::format("Rank {} failed while {}: {}", first - messages.begin(), operation, first->substr(1));
  TORCH_CHECK_WITH(OutOfMemoryError, worst != out_of_memory, message);
  throw Error(message);
}

void World::require_same(const Json& values) const {
  if (size() == 1) return;
  constexpr std::string_view operation = "comparing options";
  barrier(operation);
  const std::vector<std::string> texts = all_.gather(values.dump(), operation);
  const Json first = parse_json(texts.front());
  for (int64_t rank = 1; rank < size(); ++rank) {
    if (texts[rank] == texts.front()) continue;
    const Json other = parse_json(texts[rank]);
    for (const Json& keys : {first, other}) {
      for (const auto& item : keys.items()) {
        const Json ours = first.value(item.key(), Json());
        const Json theirs = other.value(item.key(), Json());
        require(ours == theirs, "The ranks must agree, but {} is {} on rank 0 and {} on rank {}.", item.key(),
                ours.dump(), theirs.dump(), rank);
      }
    }
  }
}

bool World::report_failure(std::string_view cause) const {
  if (size() == 1 || watchdog_->try_barrier()) return true;
  abort(cause);
  return false;
}

void World::abort(std::string_view cause) const {
  if (watchdog_)
    watchdog_->report(fmt::format("rank {} failed: {}", rank(), without_stack_trace(std::string(cause))));
}

bool World::has_failed() const {
  return watchdog_ && watchdog_->has_failed();
}

}  // namespace burnish
