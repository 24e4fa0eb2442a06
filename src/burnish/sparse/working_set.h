#pragma once

#include "burnish/sparse/request.h"
#include "burnish/sparse/store/store.h"

namespace burnish::sparse {

/// The unique rows that one pass needs on the device. As in Paddle's GPUPS and HugeCTR, a pass is a number of
/// consecutive batches, here at most `pass_steps`.
struct WorkingSet {
  /// The rows of one group of slots.
  struct Part {
    Tensor keys;                           ///< [rows] int64 on the host, grouped by slot.
    std::vector<int64_t> starts;           ///< [slots + 1]
    std::vector<Tensor> row_indices;       ///< For each batch, [batch's keys] int32: each key's row.
    Tensor rows;                           ///< [rows, layout.size] int32
    Tensor hints;                          ///< [rows] int32 on the host: each row's `HashTable::Hint`.
    std::shared_ptr<MappedBuffer> memory;  ///< On a CPU, the memory behind `rows`. A later pass reuses it.
    /// Rows that the previous pass also used stay on the device. These are their indices in the previous
    /// working set and in this one.
    Tensor reused_from;
    Tensor reused_to;
  };

  LookupRequests requests;
  std::vector<Part> parts;

  /// Returns the request's index in `requests`, or -1.
  int64_t index_of(const LookupRequest& request) const;

  int64_t rows() const;
  int64_t reused_rows() const;
};

/// Collects the keys of as many leading `requests` as fit in `max_bytes`. It does not fetch their rows.
WorkingSet plan_working_set(LookupRequests requests, const WorkingSet& previous,
                            const std::vector<SlotGroup>& groups, int64_t max_bytes);

/// Fetches the rows that are not reused from the store into host memory, through `Store::fetch`.
void fetch_rows(WorkingSet& working_set, const std::vector<SlotGroup>& groups, Store& store,
                const OptimizerArgs* args);

/// Moves the rows to the device, and there copies in the rows that are reused from the previous pass.
void move_to_device(WorkingSet& working_set, const WorkingSet& previous, at::Device device);

/// Writes a part's changed `rows`, which are on the host, back to the store. It leaves out the indices in
/// `skipped`.
void write_back_rows(const WorkingSet::Part& part, const Tensor& rows, const Tensor& skipped,
                     const SlotGroup& group, Store& store);

}  // namespace burnish::sparse
