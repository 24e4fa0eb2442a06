#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <vector>

#include "burnish/sparse/optimizer.h"
#include "burnish/sparse/store/disk.h"
#include "burnish/sparse/store/hash_table.h"

namespace burnish::sparse {

/// The host side of one rank's table. Frequently shown and recently used rows are in RAM, within a budget,
/// and the rest are on disk. If both have a row, the copy in RAM is the newer one. Threads may `fetch` and
/// `put` different slots concurrently.
class Store {
 public:
  /// Counts of rows.
  struct Stats {
    int64_t rows = 0;
    int64_t in_ram = 0;
    int64_t bytes_in_ram = 0;
    int64_t requested = 0;  ///< This and the next two are totals over all fetches.
    int64_t found_in_ram = 0;
    int64_t found_on_disk = 0;
  };

  enum class RowChange { unchanged, changed, deleted };

  Store(std::vector<Layout> layouts, int64_t budget, const std::optional<std::filesystem::path>& disk_path);

  const Layout& layout(int64_t slot) const { return layouts_[slot]; }

  /// Fills `rows` [keys, layout.size], except where the optional `skipped` is true. An unknown key gets a row
  /// initialised from `args`, or zeros if that is null, and this row is not added to the store. The optional
  /// `hints` are an output that speeds up a later `put`.
  void fetch(int64_t slot, std::span<const uint64_t> keys, const bool* skipped, const OptimizerArgs* args,
             float* rows, HashTable::Hint* hints = nullptr);

  /// Stores the `rows` that are flagged as changed and are not `skipped`, and flags them as stored.
  void put(int64_t slot, std::span<float> rows, const bool* skipped, const HashTable::Hint* hints = nullptr);

  /// Evicts rows to disk until the rest fit in the budget. If there is a disk, it also tries to leave `spare`
  /// bytes free.
  void trim(int64_t spare = 0);

  /// Calls `visitor` once for each row of a slot. It may access only the row's first `Layout::stored_words`
  /// words, and must not change whether the row is admitted.
  void visit(int64_t slot, const std::function<RowChange(float* row)>& visitor);

  /// Visits the rows of every slot.
  void visit(const std::function<RowChange(float* row)>& visitor);

  Stats stats() const;
  void reset_fetch_counts() { requested_ = found_in_ram_ = found_on_disk_ = 0; }

 private:
  void visit_disk(int64_t slot, const std::function<RowChange(float*)>& visitor);
  void evict(double kept_fraction);

  std::vector<Layout> layouts_;
  int64_t budget_;
  std::deque<HashTable> hash_tables_;
  std::unique_ptr<Disk> disk_;
  std::atomic<int64_t> rows_ = 0;
  std::atomic<int64_t> requested_ = 0;
  std::atomic<int64_t> found_in_ram_ = 0;
  std::atomic<int64_t> found_on_disk_ = 0;
};

}  // namespace burnish::sparse
