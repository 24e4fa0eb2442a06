#include "burnish/sparse/request.h"

#include <map>

namespace burnish::sparse {
namespace {

/// Validates the offsets, since the kernels do not, and returns them as int32 on the host.
Tensor checked_offsets(const SparseFeatures& batch, int64_t slots) {
  const int64_t count = batch.keys.numel();
  const int64_t bags = slots * batch.examples;
  require(batch.keys.dim() == 1 && batch.keys.scalar_type() == at::kLong,
          "Keys must be a vector of int64, but are {} {}.", c10::toString(batch.keys.scalar_type()),
          batch.keys.sizes());
  require(std::max(count, bags) < INT32_MAX,
          "A batch may have at most {} keys and as many bags, but has {} keys and {} bags.", INT32_MAX - 1,
          count, bags);
  if (!batch.offsets.defined()) {
    require(count == bags, "{} examples of {} slots have {} keys, but there are {}.", batch.examples, slots,
            bags, count);
    return {};
  }
  require(batch.offsets.dim() == 1 && batch.offsets.numel() == bags + 1 &&
              at::isIntegralType(batch.offsets.scalar_type(), /*includeBool=*/false),
          "The offsets must be slots * examples + 1 whole numbers, with {} slots, but are {} {}.", slots,
          c10::toString(batch.offsets.scalar_type()), batch.offsets.sizes());
  const Tensor offsets = batch.offsets.to(at::kCPU, at::kLong).contiguous();
  const int64_t* const first = data_of<int64_t>(offsets);
  require(first[0] == 0 && first[bags] == count && std::is_sorted(first, first + bags + 1),
          "The offsets must rise from 0 to the number of keys, {}.", count);
  return offsets.to(at::kInt);
}

/// Returns the bags of the given slots only.
SparseFeatures select_slots(const SparseFeatures& batch, const std::vector<int64_t>& slots,
                            const std::vector<int64_t>& bounds) {
  if (slots.size() + 1 == bounds.size()) return batch;
  std::vector<Tensor> keys;
  std::vector<Tensor> offsets{at::zeros({1}, at::kInt)};
  int64_t taken = 0;
  for (const int64_t slot : slots) {
    keys.push_back(batch.keys.slice(0, bounds[slot], bounds[slot + 1]));
    if (batch.offsets.defined()) {
      offsets.push_back(batch.offsets.narrow(0, slot * batch.examples + 1, batch.examples) +
                        (taken - bounds[slot]));
    }
    taken += keys.back().numel();
  }
  return {batch.examples, at::cat(keys), batch.offsets.defined() ? at::cat(offsets) : Tensor()};
}

/// [slots + 1]: where each slot's keys start.
std::vector<int64_t> slot_bounds(const SparseFeatures& batch, int64_t slots) {
  std::vector<int64_t> bounds(slots + 1);
  const int32_t* const offsets = data_of<int32_t>(batch.offsets);
  for (int64_t slot = 0; slot <= slots; ++slot) {
    bounds[slot] = offsets != nullptr ? offsets[slot * batch.examples] : slot * batch.examples;
  }
  return bounds;
}

}  // namespace

std::vector<SlotGroup> group_slots(const TableOptions& options, at::Device device) {
  const std::vector<Layout> layouts = options.layouts();
  std::map<int, std::pair<std::vector<int64_t>, std::vector<int32_t>>> by_width;
  int32_t column = 0;
  for (int64_t slot = 0; slot < options.slots(); ++slot) {
    auto& [slots, columns] = by_width[options.widths[slot]];
    slots.push_back(slot);
    columns.push_back(column);
    column += layouts[slot].values();
  }
  std::vector<SlotGroup> groups;
  groups.reserve(by_width.size());
  for (const auto& [width, members] : by_width) {
    groups.push_back({layouts[members.first.front()], members.first, to_tensor(members.second, device)});
  }
  return groups;
}

LookupRequest make_request(const SparseFeatures& batch, const std::vector<SlotGroup>& groups,
                           const TableOptions& options, at::Device device) {
  const Operators& operators = operators_of(ops::choose_backend(device, options.use_fused_kernels));
  const Tensor offsets = checked_offsets(batch, options.slots());
  const SparseFeatures all{batch.examples, batch.keys.to(device).contiguous(), offsets};
  const std::vector<int64_t> bounds = slot_bounds(all, options.slots());
  LookupRequest request{.examples = batch.examples};
  for (const SlotGroup& group : groups) {
    const SparseFeatures own = select_slots(all, group.slots, bounds);
    const UniqueKeys unique = operators.deduplicate(own.keys, slot_bounds(own, group.size()), group.size());
    Bags bags{.examples = batch.examples,
              .values = group.layout.values(),
              .mean_pooling = options.pooling == "mean",
              .columns = group.columns,
              .offsets = offsets.defined() ? own.offsets.to(device) : offsets,
              .index = unique.index,
              .starts = unique.starts};
    request.parts.push_back({std::move(bags), unique.keys.cpu(), unique.starts});
  }
  return request;
}

}  // namespace burnish::sparse
