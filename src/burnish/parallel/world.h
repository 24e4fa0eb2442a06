#pragma once

#include <exception>
#include <functional>

#include "burnish/core/json.h"
#include "burnish/parallel/group.h"

namespace burnish {

/// All the ranks of a launch, and error handling across them. A default world is this process alone.
class World {
 public:
  struct Launch {
    std::string group;  ///< A group of all ranks, for host and device tensors.
    std::string
        control_group;  ///< Another one, only for barriers, so that no other collective can match a barrier.
    int64_t ranks_on_machine = 1;
    double timeout = 1800;  ///< In seconds.
  };

  World() = default;
  explicit World(const Launch& launch);

  int64_t rank() const { return all_.rank(); }
  int64_t size() const { return all_.size(); }
  int64_t ranks_on_machine() const { return ranks_on_machine_; }
  const Group& all() const { return all_; }

  /// Wraps another of torch.distributed's process groups, under the same watchdog.
  Group group(const std::string& name) const { return {name, watchdog_}; }

  /// Runs `work` on every rank, then waits for the others as long as they are alive. If it throws on any
  /// rank, this throws on all, and the world stays usable. A rank gets its own exception, or else one that
  /// names the failed rank. That is an out-of-memory error if nothing worse happened.
  void run_synchronized(std::string_view operation, const std::function<void()>& work) const;

  /// Waits for all ranks, as long as they are alive.
  void barrier(std::string_view operation) const {
    run_synchronized(operation, [] {});
  }

  /// Throws on every rank, naming a key, unless the JSON object is the same on all.
  void require_same(const Json& values) const;

  /// Called by a rank that is handling an exception. Returns true if all ranks are doing so, and can
  /// therefore still run collectives. Otherwise it aborts the others.
  bool report_failure(std::string_view cause) const;

  /// Makes all ranks stop, for when this one cannot do a transfer that others may be waiting for.
  void abort(std::string_view cause) const;

  /// Whether a rank has been lost. Every collective then throws.
  bool has_failed() const;

 private:
  void exchange_status(std::string_view operation, const std::exception_ptr& thrown) const;

  std::shared_ptr<Watchdog> watchdog_;
  Group all_;
  Group control_group_;
  int64_t ranks_on_machine_ = 1;
  /// Whether all ranks already know of the exception in flight, so that an enclosing call needs no barrier.
  std::shared_ptr<bool> is_error_shared_ = std::make_shared<bool>(false);
};

}  // namespace burnish
