#pragma once

// What ranks send each other. Every rank makes these calls in one order, from the thread that trains.

#include "burnish/parallel/group.h"
#include "burnish/sparse/request.h"

namespace burnish::sparse {

inline int64_t owner_of(int64_t slot, uint64_t key, int64_t ranks) {
  return static_cast<int64_t>((derive_key(slot + 1, key) >> 32) * ranks >> 32);
}

/// Sends the keys of some batches to their owners. Each request then wants what any rank asks of this one.
void route_requests(const Requests& requests, const std::vector<SlotGroup>& groups, const Group& ranks);

/// From the `values` of the received keys to those of this rank's batch, in `Route::order`.
Tensor send_values(const Route& route, const Tensor& values, const Group& ranks);

/// From the `sums` of this rank's batch to those of the `wanted` keys over all ranks, added in their order.
Tensor send_sums(const Route& route, const Tensor& sums, int64_t wanted, const Group& ranks);

}  // namespace burnish::sparse
