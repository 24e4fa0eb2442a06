#include "burnish/parallel/world.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "burnish/core/error.h"
#include "burnish/core/memory.h"
#include "burnish/parallel/watch.h"

namespace burnish {
namespace {

/// The worst of all ranks' decides what they do.
enum Fate : int64_t { success, lack_of_memory, failure };

struct Report {
  Fate fate = success;
  std::string message;
};

/// Python's exceptions list their frames after this.
std::string without_frames(const std::string& message) {
  return message.substr(0, message.find("\n\nAt:\n"));
}

Report report_of(const std::exception_ptr& thrown) try {
  if (thrown) std::rethrow_exception(thrown);
  return {};
} catch (const std::exception& error) {
  return {is_out_of_memory(error) ? lack_of_memory : failure, without_frames(error.what())};
}

std::shared_ptr<Watch> make_watch(const World::Launch& launch) {
  const auto group = c10d::resolve_process_group(launch.meetings);
  return std::make_shared<Watch>(*group->getStore(), group->getRank(), group->getSize(),
                                 Watch::Seconds(launch.timeout));
}

}  // namespace

World::World(const Launch& launch)
    : watch_(make_watch(launch)),
      all_(launch.group, watch_),
      meetings_(launch.meetings, watch_),
      ranks_on_machine_(launch.ranks_on_machine) {}

void World::together(std::string_view operation, const std::function<void()>& work) const {
  if (size() == 1) return work();
  *has_met_ = false;
  std::exception_ptr thrown;
  try {
    work();
  } catch (const std::exception&) {
    if (*has_met_ || has_failed()) throw;
    thrown = std::current_exception();
  }
  try {
    meet(operation, thrown);
  } catch (const std::exception&) {
    // A rank's own error says more than that the others gave up on it.
    if (thrown && has_failed()) std::rethrow_exception(thrown);
    throw;
  }
}

void World::meet(std::string_view operation, const std::exception_ptr& thrown) const {
  const Report own = report_of(thrown);
  const int64_t worst =
      meetings_.reduce<int64_t>({own.fate}, operation, Reduction::most, Patience::endless).front();
  *has_met_ = worst != success;
  if (worst == success) return;
  const std::vector<std::string> messages =
      meetings_.gather(own.fate == worst ? ":" + own.message : "", operation);
  if (own.fate == worst) std::rethrow_exception(thrown);
  const auto first =
      std::find_if(messages.begin(), messages.end(), [](const auto& one) { return !one.empty(); });
  const std::string message =
      fmt::format("Rank {} failed while {}: {}", first - messages.begin(), operation, first->substr(1));
  TORCH_CHECK_WITH(OutOfMemoryError, worst != lack_of_memory, message);
  throw Error(message);
}

void World::require_same(const Json& values) const {
  if (size() == 1) return;
  constexpr std::string_view operation = "comparing options";
  together(operation, [] {});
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

bool World::leave(std::string_view cause) const {
  if (size() == 1 || watch_->do_all_come()) return true;
  abandon(cause);
  return false;
}

void World::abandon(std::string_view cause) const {
  if (watch_) watch_->report(fmt::format("rank {} failed: {}", rank(), without_frames(std::string(cause))));
}

bool World::has_failed() const {
  return watch_ && watch_->has_failed();
}

}  // namespace burnish
