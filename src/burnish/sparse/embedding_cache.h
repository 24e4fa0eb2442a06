#pragma once

#include <deque>

#include "burnish/sparse/threads.h"
#include "burnish/sparse/working_set.h"

namespace burnish::sparse {

/// Cache statistics for one rank, counted in rows.
struct CacheStats {
  int64_t on_device = 0;
  int64_t needed = 0;  ///< The total size of all working sets so far.
  int64_t reused = 0;  ///< How many of those rows were already on the device.
  Store::Stats store;  ///< Taken at the start of this pass, or at the last `flush_and_trim`.
};

/// Keeps the current pass's rows on the device, and moves rows between the device and the store, like
/// HugeCTR's embedding training cache. While one pass trains, a background thread writes back the previous
/// pass and fetches the next. That thread has exclusive use of the store and never fetches a row that the
/// device holds, so it never reads a stale row. It runs no collectives.
class EmbeddingCache {
 public:
  EmbeddingCache(const TableOptions& options, std::vector<SlotGroup> groups, at::Device device,
                 int64_t ranks_on_machine);
  EmbeddingCache(const EmbeddingCache&) = delete;
  EmbeddingCache& operator=(const EmbeddingCache&) = delete;

  /// Adds upcoming batches to the prefetch queue, in the order in which they will be acquired.
  void enqueue(const LookupRequests& requests);

  /// Empties the prefetch queue.
  void clear_queue();

  /// Returns a working set on the device that contains the request's rows. Any request may be acquired at any
  /// time, and more than once.
  const WorkingSet& acquire(const std::shared_ptr<LookupRequest>& request);

  /// Like `acquire`, but marks the working set as dirty.
  const WorkingSet& acquire_for_update(const std::shared_ptr<LookupRequest>& request);

  /// Returns a read-only copy of one batch's rows on the device, with zeros for unknown keys.
  WorkingSet peek(const std::shared_ptr<LookupRequest>& request);

  /// Writes all changes back and returns the store, which may be read until the next call.
  Store& flush();

  /// Like `flush`, and also trims the store to its budget.
  Store& flush_and_trim();

  /// Like `flush_and_trim`, and also drops the device's rows, so that the caller may modify the store.
  Store& flush_and_invalidate();

  /// Deletes all rows, and returns the empty store.
  Store& clear();

  CacheStats stats() const { return stats_; }

 private:
  void require_fits_device(const LookupRequest& request) const;
  LookupRequests next_requests() const;
  WorkingSet fetch_working_set(LookupRequests requests);
  void advance();
  bool uses_thread() const;
  void start_prefetch();
  void run_in_background(std::function<void()> job);
  void wait();

  TableOptions options_;
  std::vector<SlotGroup> groups_;
  at::Device device_;
  int64_t host_bytes_;
  int64_t pass_bytes_;
  std::unique_ptr<Store> store_;
  std::deque<std::shared_ptr<LookupRequest>> queue_;
  WorkingSet current_;
  bool is_dirty_ = false;        ///< Whether the current working set is dirty.
  bool is_prefetching_ = false;  ///< Whether prefetching of the next pass has started.
  CacheStats stats_;

  // While `background_job_` runs, it owns the members below and the store, and reads the current working
  // set's keys.
  WorkingSet next_;
  std::vector<std::shared_ptr<MappedBuffer>> spare_memory_;
  std::future<void> background_job_;
  BackgroundThread thread_;  ///< Declared last, so that its destructor waits first.
};

}  // namespace burnish::sparse
