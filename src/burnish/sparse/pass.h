#pragma once

#include "burnish/sparse/request.h"
#include "burnish/sparse/store/store.h"

namespace burnish::sparse {

/// The rows that a run of batches needs, each once.
struct Pass {
  /// Of one group of slots.
  struct Part {
    Tensor keys;                    ///< [rows] int64 on the host, slot by slot.
    std::vector<int64_t> starts;    ///< [slots + 1]
    std::vector<Tensor> places;     ///< For each batch, [wanted] int32: each key's row.
    Tensor rows;                    ///< [rows, layout.size] int32
    Tensor hints;                   ///< [rows] int32 on the host: where RAM had each.
    std::shared_ptr<Pages> memory;  ///< Of the rows on a CPU, which a later pass uses again.
    /// Rows that the pass before also has never leave the device. These are their places there and here.
    Tensor carried_from;
    Tensor carried_to;
  };

  Requests requests;
  std::vector<Part> parts;

  /// Of the request among this pass's, or -1.
  int64_t number_of(const Request& request) const;

  int64_t rows() const;
  int64_t carried_rows() const;
};

/// A pass with its keys and no rows yet. It takes as many of the requests, from the first, as fit.
Pass plan_pass(Requests requests, const Pass& before, const std::vector<SlotGroup>& groups,
               int64_t most_bytes);

/// Fills the rows that are not carried, on the host, as `Store::fetch` does.
void fetch_rows(Pass& pass, const std::vector<SlotGroup>& groups, Store& store, const Rule* rule);

/// Moves the pass to the device, and there copies the carried rows into it.
void move_to_device(Pass& pass, const Pass& before, at::Device device);

/// Puts a part's changed `rows`, which are on the host, in the store, but for those at `skipped`.
void store_rows(const Pass::Part& part, const Tensor& rows, const Tensor& skipped, const SlotGroup& group,
                Store& store);

}  // namespace burnish::sparse
