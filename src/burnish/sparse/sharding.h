#pragma once

// Row-wise sharding: the all-to-all exchanges of keys, rows and gradients. Every rank must make these calls
// in the same order, from the training thread.

#include "burnish/parallel/group.h"
#include "burnish/sparse/request.h"

namespace burnish::sparse {

inline int64_t owner_of(int64_t slot, uint64_t key, int64_t ranks) {
  return static_cast<int64_t>((derive_key(slot + 1, key) >> 32) * ranks >> 32);
}

/// Sends each batch's keys to the ranks that own them (TorchRec's input_dist). Afterwards each request lists
/// the keys that any rank needs from this one.
void route_requests(const LookupRequests& requests, const std::vector<SlotGroup>& groups, const Group& ranks);

/// Sends the received keys' values back to the ranks that asked for them. A local key's values are
/// `source[row_indices[key]]`. Returns the values of this rank's batch, in `AllToAllPlan::order`.
Tensor send_values(const AllToAllPlan& route, const Tensor& source, const Tensor& row_indices,
                   const Operators& operators, const Group& ranks);

/// Sends the gradient `sums` of this rank's batch to the keys' owners. Returns the totals for the
/// `local_keys` keys that this rank owns, added in rank order.
Tensor send_sums(const AllToAllPlan& route, const Tensor& sums, int64_t local_keys, const Group& ranks);

}  // namespace burnish::sparse
