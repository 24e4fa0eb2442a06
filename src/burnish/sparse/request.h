#pragma once

#include <memory>
#include <vector>

#include "burnish/sparse/operators.h"
#include "burnish/sparse/options.h"

namespace burnish::sparse {

/// A batch as a model has it: for each slot and then each example, a bag of keys.
struct Keys {
  int64_t examples = 0;
  Tensor keys;     ///< [keys] int64, whose bits are the key.
  Tensor offsets;  ///< [slots * examples + 1] integers: where each bag starts. Absent if each has one key.
};

/// The slots of one width, which the operators take together.
struct SlotGroup {
  Layout layout;
  std::vector<int64_t> slots;
  Tensor columns;  ///< As in `Bags`.

  int64_t size() const { return std::ssize(slots); }
};

std::vector<SlotGroup> group_slots(const TableOptions& options, at::Device device);

/// How a batch's keys reach the ranks that own them. Their values come back the same way.
struct Route {
  Tensor order;                   ///< [distinct] int32: the batch's keys, owner by owner.
  Tensor places;                  ///< [distinct] int32: each key's place in that order.
  std::vector<int64_t> sent;      ///< [ranks]: how many keys go to each, and
  std::vector<int64_t> received;  ///< how many come from it.
  Tensor index;                   ///< [received] int32: which of this rank's wanted keys each is.
};

/// A batch with its keys deduplicated, ready for a table.
struct Request {
  struct Part {
    Bags bags;
    Tensor wanted;                ///< [keys] int64 on the host: the rows of this rank's that the step needs.
    std::vector<int64_t> starts;  ///< [slots + 1]: where each slot's begin among them.
    Route route;                  ///< Only among several ranks.
  };

  int64_t examples = 0;
  std::vector<Part> parts;  ///< One for each group of slots.
};

using Requests = std::vector<std::shared_ptr<Request>>;

/// Checks and deduplicates a batch. It then wants all of its own keys, until it is routed.
Request make_request(const Keys& batch, const std::vector<SlotGroup>& groups, const TableOptions& options,
                     at::Device device);

}  // namespace burnish::sparse
