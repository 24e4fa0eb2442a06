#pragma once

#include "burnish/core/metrics.h"
#include "burnish/parallel/world.h"
#include "burnish/sparse/embedding_cache.h"

namespace burnish::sparse {

/// The state that links one export to the next.
struct ExportState {
  std::string written_id;          ///< The id of the last base or delta that this table wrote.
  std::string loaded_id;           ///< The id of the last export it loaded. Empty once the rows have changed.
  std::vector<RowHeader> deleted;  ///< Tombstones of rows that were deleted after they were exported.
};

/// An embedding table with 64-bit keys, divided into slots (sparse features), with a fused optimizer. Rows
/// are sharded across ranks by key. All ranks must make the same calls in the same order, except for
/// `prepare`.
class Table {
 public:
  Table(const TableOptions& options, at::Device device, World world = {});

  const TableOptions& options() const { return options_; }
  const World& world() const { return world_; }
  at::Device device() const { return device_; }

  /// The width of the pooled output. Each slot contributes its optional first-order weight, then its vector.
  int64_t columns() const { return columns_; }

  /// Deduplicates a batch's keys. Any thread may call this at any time.
  std::shared_ptr<LookupRequest> prepare(const SparseFeatures& batch) const;

  /// Sends the keys to their owners. Call it once for each request, before the request is enqueued or looked
  /// up.
  void route(const LookupRequests& requests) const;

  /// Returns the pooled embeddings, [examples, columns], and changes no row. Unless `training` is true, an
  /// unknown key reads as zeros.
  Tensor look_up(const std::shared_ptr<LookupRequest>& request, bool training);

  /// Adds the batch's shows and clicks, creates missing rows, and takes one optimizer step on each row.
  void backward_and_update(const std::shared_ptr<LookupRequest>& request, const PooledGradient& grad_output);

  /// Paddle's end-of-day shrink. It decays the counts, deletes rows with a low score or no recent use, and
  /// returns how many it deleted.
  int64_t shrink();

  /// Returns the row count and hit rate of each tier, over all ranks.
  Metrics report() const;

  EmbeddingCache& cache() { return cache_; }
  ExportState& export_state() { return export_state_; }
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }

 private:
  TableOptions options_;
  at::Device device_;
  World world_;
  const Operators& operators_;
  std::vector<SlotGroup> groups_;
  EmbeddingCache cache_;
  ExportState export_state_;
  int64_t columns_ = 0;
  int64_t steps_ = 0;
};

/// Returns a copy of this rank's rows of a slot, on the host and sorted by key as int64. The tensors are
/// `keys`, `values` [rows, layout.values()], `shows`, `clicks` and `admitted`.
NamedTensors read_rows(Table& table, int64_t slot);

/// Sets `values` [keys, layout.values()] for those `keys` that this rank owns. Missing rows are created, and
/// all are admitted. Show and click counts and optimizer state do not change.
void assign_rows(Table& table, int64_t slot, const Tensor& keys, const Tensor& values);

}  // namespace burnish::sparse
