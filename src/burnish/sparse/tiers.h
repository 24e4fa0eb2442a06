#pragma once

#include <deque>

#include "burnish/sparse/pass.h"
#include "burnish/sparse/worker.h"

namespace burnish::sparse {

/// Counts of one rank's rows.
struct Census {
  int64_t on_device = 0;
  int64_t needed = 0;   ///< By all passes so far, of which
  int64_t carried = 0;  ///< these were on the device already.
  Store::Tally store;   ///< As the present pass began, or at the last `settle`.
};

/// Moves one rank's rows between the device and the store, a pass at a time. While a pass trains, a thread
/// stores the one before and fetches the one after. That thread has the store to itself, and fetches no row
/// that the device holds, so it never sees a stale one. It takes no part in collectives.
class Tiers {
 public:
  Tiers(const TableOptions& options, std::vector<SlotGroup> groups, at::Device device,
        int64_t ranks_on_machine);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;

  /// Says which batches will be opened after those already announced.
  void announce(const Requests& requests);

  /// Forgets the batches that were announced and not opened.
  void forget();

  /// The pass on the device, once it holds the request. Any request may be opened at any time, and again.
  const Pass& open(const std::shared_ptr<Request>& request);

  /// The same, for a step that changes its rows.
  const Pass& open_to_change(const std::shared_ptr<Request>& request);

  /// A copy of one batch's rows on the device, with zeros for unknown keys.
  Pass peek(const std::shared_ptr<Request>& request);

  /// The store, with every change in it, for reading until the next call.
  Store& flush();

  /// The same, within its budget.
  Store& settle();

  /// The same for changing, since no copy of a row is left outside it.
  Store& vacate();

  /// The same, with no rows.
  Store& clear();

  Census census() const { return census_; }

 private:
  void require_room(const Request& request) const;
  Requests next_requests() const;
  Pass stage(Requests requests);
  void turn();
  bool uses_thread() const;
  void look_ahead();
  void run_behind(std::function<void()> job);
  void wait();

  TableOptions options_;
  std::vector<SlotGroup> groups_;
  at::Device device_;
  int64_t host_bytes_;
  int64_t pass_bytes_;
  std::unique_ptr<Store> store_;
  std::deque<std::shared_ptr<Request>> announced_;
  Pass present_;
  bool has_changes_ = false;  ///< Which the store has not seen, in the present pass.
  bool is_staging_ = false;   ///< Whether the next pass has been started.
  Census census_;

  // While `behind_` runs it owns these and the store, and reads the present pass's keys.
  Pass next_;
  std::vector<std::shared_ptr<Pages>> spare_memory_;
  std::future<void> behind_;
  Worker worker_;  ///< Last, so that it is waited for first.
};

}  // namespace burnish::sparse
