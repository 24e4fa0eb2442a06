#include "burnish/sparse/sharding.h"

#include <c10/util/accumulate.h>

#include <numeric>

#include "burnish/sparse/threads.h"

namespace burnish::sparse {
namespace {

Tensor all_to_all(const Tensor& rows, const std::vector<int64_t>& sent, const std::vector<int64_t>& received,
                  const Group& ranks, std::string_view operation) {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape.front() = c10::sum_integers(received);
  Tensor result = rows.new_empty(shape);
  ranks.all_to_all(result, received, rows, sent, operation).wait();
  return result;
}

/// Sorts a part's keys by owner. Returns how many keys go to each rank from each slot, [ranks, slots].
Tensor sort_by_owner(LookupRequest::Part& part, const SlotGroup& group, int64_t ranks) {
  const int64_t* const keys = data_of<int64_t>(part.local_keys);
  const int64_t slots = group.size();
  const auto for_each_key = [&](const auto& work) {
    for_each_task(slots, part.local_keys.numel(), [&](int64_t slot) {
      for (int64_t key = part.starts[slot]; key < part.starts[slot + 1]; ++key) {
        work(key, owner_of(group.slots[slot], keys[key], ranks) * slots + slot);
      }
    });
  };
  std::vector<int64_t> next(ranks * slots);
  for_each_key([&](int64_t /*key*/, int64_t run) { ++next[run]; });
  Tensor lengths = to_tensor(next).view({ranks, slots});
  std::exclusive_scan(next.begin(), next.end(), next.begin(), int64_t{0});

  std::vector<int32_t> order(part.local_keys.numel());
  std::vector<int32_t> row_indices(order.size());
  for_each_key([&](int64_t key, int64_t run) {
    row_indices[key] = static_cast<int32_t>(next[run]++);
    order[row_indices[key]] = static_cast<int32_t>(key);
  });
  const at::Device device = part.bags.index.device();
  part.route = {to_tensor(order, device), to_tensor(row_indices, device), to_vector<int64_t>(lengths.sum(1))};
  part.local_keys = part.local_keys.index_select(0, to_tensor(order));
  return lengths;
}

/// Deduplicates the received `keys`, which are ordered by rank and then by slot, with these `lengths` [ranks,
/// slots].
void receive_keys(LookupRequest::Part& part, const Tensor& keys, const Tensor& lengths) {
  const auto bounds = to_vector<int64_t>(at::constant_pad_nd(lengths.flatten().cumsum(0), {1, 0}));
  const UniqueKeys unique = cpu_operators.deduplicate(keys, bounds, lengths.size(1));
  part.local_keys = unique.keys;
  part.starts = unique.starts;
  part.route.received = to_vector<int64_t>(lengths.sum(1));
  part.route.index = unique.index.to(part.bags.index.device());
}

void route_group(const std::vector<LookupRequest::Part*>& parts, const SlotGroup& group, const Group& ranks) {
  constexpr std::string_view operation = "exchanging a table's keys";
  const int64_t batches = std::ssize(parts);
  std::vector<Tensor> lengths;
  std::vector<Tensor> pieces(ranks.size() * batches);
  for (int64_t batch = 0; batch < batches; ++batch) {
    lengths.push_back(sort_by_owner(*parts[batch], group, ranks.size()));
    const std::vector<Tensor> by_owner = parts[batch]->local_keys.split_with_sizes(parts[batch]->route.sent);
    for (int64_t owner = 0; owner < ranks.size(); ++owner) pieces[owner * batches + batch] = by_owner[owner];
  }
  const Tensor sent = at::stack(lengths, 1);  // [ranks, batches, slots]
  const std::vector<int64_t> ones(ranks.size(), 1);
  const Tensor received = all_to_all(sent, ones, ones, ranks, operation);
  const Tensor keys = all_to_all(at::cat(pieces), to_vector<int64_t>(sent.sum({1, 2})),
                                 to_vector<int64_t>(received.sum({1, 2})), ranks, operation);

  pieces = keys.split_with_sizes(to_vector<int64_t>(received.sum(2)));
  for (int64_t batch = 0; batch < batches; ++batch) {
    std::vector<Tensor> by_source(ranks.size());
    for (int64_t source = 0; source < ranks.size(); ++source)
      by_source[source] = pieces[source * batches + batch];
    receive_keys(*parts[batch], at::cat(by_source), received.select(1, batch));
  }
}

/// `index_add_` on a CPU, where ATen's dispatches a kernel for each row.
void add_rows(const Tensor& total, const Tensor& index, const Tensor& terms) {
  const int64_t size = terms.size(1);
  float* const totals = data_of<float>(total);
  const float* term = data_of<float>(terms);
  for (const int32_t row : std::span(data_of<int32_t>(index), index.numel())) {
    float* const sum = totals + row * size;
    for (int64_t i = 0; i < size; ++i) sum[i] += term[i];
    term += size;
  }
}

}  // namespace

void route_requests(const LookupRequests& requests, const std::vector<SlotGroup>& groups,
                    const Group& ranks) {
  if (ranks.size() == 1) return;
  const int64_t own = std::ssize(requests);
  const auto largest = ranks.reduce<int64_t>({own, -own}, "counting a table's batches", Reduction::max);
  require(largest[0] == -largest[1],
          "Every rank must give the table the same number of batches, even if they are empty, but one rank "
          "gave {} and another gave {}.",
          largest[0], -largest[1]);
  for (size_t group = 0; group < groups.size() && own > 0; ++group) {
    std::vector<LookupRequest::Part*> parts;
    for (const auto& request : requests) parts.push_back(&request->parts[group]);
    route_group(parts, groups[group], ranks);
  }
}

Tensor send_values(const AllToAllPlan& route, const Tensor& source, const Tensor& row_indices,
                   const Operators& operators, const Group& ranks) {
  // Pooling bags of one key is a gather, and is several times faster than `index_select` on strided rows.
  const Bags keys{.examples = route.index.numel(),
                  .values = source.size(1),
                  .columns = route.index.new_zeros({1}),
                  .index = route.index,
                  .starts = {0, row_indices.numel()}};
  const Tensor values = source.new_empty({keys.examples, keys.values});
  operators.pool(keys, source, row_indices, values);
  return all_to_all(values, route.received, route.sent, ranks, "exchanging a table's rows");
}

Tensor send_sums(const AllToAllPlan& route, const Tensor& sums, int64_t local_keys, const Group& ranks) {
  const Tensor terms = all_to_all(sums.index_select(0, route.order), route.sent, route.received, ranks,
                                  "exchanging a table's gradients");
  Tensor total = sums.new_zeros({local_keys, sums.size(1)});
  if (total.is_cpu()) {
    add_rows(total, route.index, terms);
    return total;
  }
  // No rank sends a key twice, so adding one rank at a time is deterministic even with a GPU's atomic
  // additions.
  int64_t first = 0;
  for (const int64_t count : route.received) {
    total.index_add_(0, route.index.narrow(0, first, count), terms.narrow(0, first, count));
    first += count;
  }
  return total;
}

}  // namespace burnish::sparse
