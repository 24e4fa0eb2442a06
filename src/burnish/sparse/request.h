#pragma once

#include <memory>
#include <vector>

#include "burnish/sparse/operators.h"
#include "burnish/sparse/options.h"

namespace burnish::sparse {

/// A batch's sparse features, laid out like TorchRec's KeyedJaggedTensor: one bag of keys for each slot and
/// example, ordered by slot.
struct SparseFeatures {
  int64_t examples = 0;
  Tensor keys;     ///< [keys] int64, read as unsigned keys.
  Tensor offsets;  ///< [slots * examples + 1] integers: where each bag starts. Absent if each has one key.
};

/// Slots of equal width, which the operators process together.
struct SlotGroup {
  Layout layout;
  std::vector<int64_t> slots;
  Tensor columns;  ///< As in `Bags`.

  int64_t size() const { return std::ssize(slots); }
};

std::vector<SlotGroup> group_slots(const TableOptions& options, at::Device device);

/// The all-to-all plan that sends a batch's keys to the ranks that own them. Their values return by the same
/// plan.
struct AllToAllPlan {
  Tensor order;                   ///< [unique] int32: the batch's keys, sorted by owner.
  Tensor row_indices;             ///< [unique] int32: each key's index in that order.
  std::vector<int64_t> sent;      ///< [ranks]: how many keys go to each rank.
  std::vector<int64_t> received;  ///< [ranks]: how many keys come from each rank.
  Tensor index;                   ///< [received] int32: each received key's index in `local_keys`.
};

/// A batch whose keys are deduplicated, ready to be looked up in a table.
struct LookupRequest {
  struct Part {
    Bags bags;
    Tensor local_keys;  ///< [keys] int64 on the host: the keys of this rank's rows that the step needs.
    std::vector<int64_t> starts;  ///< [slots + 1]: the offset of each slot's keys.
    AllToAllPlan route;           ///< Used only with several ranks.
  };

  int64_t examples = 0;
  std::vector<Part> parts;  ///< One for each group of slots.
};

using LookupRequests = std::vector<std::shared_ptr<LookupRequest>>;

/// Validates and deduplicates a batch. Until it is routed, its `local_keys` are all of its own keys.
LookupRequest make_request(const SparseFeatures& batch, const std::vector<SlotGroup>& groups,
                           const TableOptions& options, at::Device device);

}  // namespace burnish::sparse
