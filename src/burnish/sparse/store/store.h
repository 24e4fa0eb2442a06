#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <vector>

#include "burnish/sparse/rule.h"
#include "burnish/sparse/store/disk.h"
#include "burnish/sparse/store/shelf.h"

namespace burnish::sparse {

/// One rank's rows off the device: the hot and recent in RAM within a budget, and the rest on disk. Where
/// both have a row, RAM's is the newer. Threads may `fetch` and `put` different slots at once.
class Store {
 public:
  /// Counts of rows.
  struct Tally {
    int64_t rows = 0;
    int64_t in_ram = 0;
    int64_t bytes_in_ram = 0;
    int64_t asked = 0;  ///< These three are of all fetches so far.
    int64_t found_in_ram = 0;
    int64_t found_on_disk = 0;
  };

  enum class Fate { same, changed, deleted };

  Store(std::vector<Layout> layouts, int64_t budget, const std::optional<std::filesystem::path>& disk_path);

  const Layout& layout(int64_t slot) const { return layouts_[slot]; }

  /// Fills `rows` [keys, layout.size], but for those that are `skipped` (optional). An unknown key gets a new
  /// row by the `rule` or, with none, zeros. Neither is kept. The `hints` that it fills make `put` quicker.
  void fetch(int64_t slot, std::span<const uint64_t> keys, const bool* skipped, const Rule* rule, float* rows,
             Shelf::Hint* hints = nullptr);

  /// Keeps those of the `rows` that have changed and are not `skipped`, and marks them so.
  void put(int64_t slot, std::span<float> rows, const bool* skipped, const Shelf::Hint* hints = nullptr);

  /// Spills rows until the rest fit in the budget. Where there is a disk, it tries to leave `spare` bytes
  /// free.
  void trim(int64_t spare = 0);

  /// Shows each row of a slot once. Only its first `Layout::kept` words may be touched, and it must stay
  /// admitted or not.
  void visit(int64_t slot, const std::function<Fate(float* row)>& decide);

  /// Likewise, for every slot.
  void visit(const std::function<Fate(float* row)>& decide);

  Tally tally() const;
  void forget_fetches() { asked_ = found_in_ram_ = found_on_disk_ = 0; }

 private:
  void visit_disk(int64_t slot, const std::function<Fate(float*)>& decide);
  void spill(double staying_share);

  std::vector<Layout> layouts_;
  int64_t budget_;
  std::deque<Shelf> shelves_;
  std::unique_ptr<Disk> disk_;
  std::atomic<int64_t> rows_ = 0;
  std::atomic<int64_t> asked_ = 0;
  std::atomic<int64_t> found_in_ram_ = 0;
  std::atomic<int64_t> found_on_disk_ = 0;
};

}  // namespace burnish::sparse
