#pragma once

#include "burnish/core/metrics.h"
#include "burnish/parallel/world.h"
#include "burnish/sparse/tiers.h"

namespace burnish::sparse {

/// What a table carries from one export to the next.
struct Lineage {
  std::string written;             ///< The id of the last base or delta that this table wrote, and
  std::string followed;            ///< that of the last one it loaded, unless it has learned since.
  std::vector<RowHeader> deleted;  ///< Exported rows that have been deleted since.
};

/// Embedding rows under 64-bit keys, in slots, with their optimizer. Each rank holds the rows that it owns.
/// Where there are several, all make the same calls in one order, but for `prepare`.
class Table {
 public:
  Table(const TableOptions& options, at::Device device, World world = {});

  const TableOptions& options() const { return options_; }
  const World& world() const { return world_; }
  at::Device device() const { return device_; }

  /// The floats that an example's bags pool to: for each slot, any first-order weight and then the vector.
  int64_t columns() const { return columns_; }

  /// Any thread may call it, at any time.
  std::shared_ptr<Request> prepare(const Keys& batch) const;

  /// Each request is routed once, before it is announced or looked up.
  void route(const Requests& requests) const;

  /// [examples, columns]. Unless it is `training`, an unknown key reads as zeros. It changes no row.
  Tensor look_up(const std::shared_ptr<Request>& request, bool training);

  /// Counts the batch's keys, creates their rows, and updates each once.
  void learn(const std::shared_ptr<Request>& request, const Feedback& feedback);

  /// Ends a day: decays the counts, and deletes the rows that are cold or long unseen. Gives their number.
  int64_t shrink();

  /// Rows and hit rates of each tier, over all ranks.
  Metrics report() const;

  Tiers& tiers() { return tiers_; }
  Lineage& lineage() { return lineage_; }
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }

 private:
  TableOptions options_;
  at::Device device_;
  World world_;
  const Operators& operators_;
  std::vector<SlotGroup> groups_;
  Tiers tiers_;
  Lineage lineage_;
  int64_t columns_ = 0;
  int64_t steps_ = 0;
};

}  // namespace burnish::sparse
