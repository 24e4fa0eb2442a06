#pragma once

#include <exception>
#include <functional>

#include "burnish/core/json.h"
#include "burnish/parallel/group.h"

namespace burnish {

/// All the ranks of a launch, and how they fail together. A default world is this process alone.
class World {
 public:
  struct Launch {
    std::string group;     ///< Of all ranks, for tensors on the host and on the device.
    std::string meetings;  ///< Likewise, for the host. Apart, so that a meeting is matched only by a meeting.
    int64_t ranks_on_machine = 1;
    double timeout = 1800;  ///< In seconds.
  };

  World() = default;
  explicit World(const Launch& launch);

  int64_t rank() const { return all_.rank(); }
  int64_t size() const { return all_.size(); }
  int64_t ranks_on_machine() const { return ranks_on_machine_; }
  const Group& all() const { return all_; }

  /// Another process group that torch.distributed has opened, under the same watch.
  Group group(const std::string& name) const { return {name, watch_}; }

  /// Does `work` on every rank, and waits for the slowest for as long as it is alive. If the work throws on
  /// any, this throws on all, and the world can go on: the rank's own exception, or else an error that names
  /// the rank, or a lack of memory if that is all that went wrong.
  void together(std::string_view operation, const std::function<void()>& work) const;

  /// Refuses, on every rank, a JSON object that is not the same on all, and names a key that differs.
  void require_same(const Json& values) const;

  /// For a rank that an exception is taking out of its work. Returns whether all the ranks are leaving, and
  /// so can still act together. If not, the others are told and stop.
  bool leave(std::string_view cause) const;

  /// For a rank that cannot do a transfer which others may be waiting in. They are told and stop.
  void abandon(std::string_view cause) const;

  /// Whether a rank has been lost. Every collective then throws.
  bool has_failed() const;

 private:
  void meet(std::string_view operation, const std::exception_ptr& thrown) const;

  std::shared_ptr<Watch> watch_;
  Group all_;
  Group meetings_;
  int64_t ranks_on_machine_ = 1;
  /// Whether the exception that is in flight came from a meeting, so that one around it needs no other.
  std::shared_ptr<bool> has_met_ = std::make_shared<bool>(false);
};

}  // namespace burnish
