#include "burnish/sparse/pass.h"

#include <cstring>
#include <numeric>

#include "burnish/sparse/numbering.h"
#include "burnish/sparse/threads.h"

namespace burnish::sparse {
namespace {

/// What planning finds for one slot, numbered within the slot.
struct SlotPlan {
  std::unique_ptr<int64_t[]> keys;
  std::unique_ptr<int32_t[]> carried_from;
  std::unique_ptr<int32_t[]> carried_to;
  int64_t rows = 0;
  int64_t carried = 0;
};

using Wanted = std::vector<const Request::Part*>;

SlotPlan plan_slot(const Wanted& wanted, const std::vector<Tensor>& places, const Pass::Part* before,
                   int64_t slot) {
  int64_t most = 0;
  for (const Request::Part* part : wanted) most += part->starts[slot + 1] - part->starts[slot];
  SlotPlan plan{std::make_unique_for_overwrite<int64_t[]>(most)};
  Numbering numbering(most, plan.keys.get());
  for (size_t batch = 0; batch < wanted.size(); ++batch) {
    const int64_t first = wanted[batch]->starts[slot];
    numbering.add(data_of<int64_t>(wanted[batch]->wanted) + first, wanted[batch]->starts[slot + 1] - first,
                  data_of<int32_t>(places[batch]) + first);
  }
  plan.rows = numbering.size();
  if (before == nullptr) return plan;
  const int64_t earlier = before->starts[slot + 1] - before->starts[slot];
  plan.carried_from = std::make_unique_for_overwrite<int32_t[]>(earlier);
  plan.carried_to = std::make_unique_for_overwrite<int32_t[]>(earlier);
  plan.carried = numbering.find(data_of<int64_t>(before->keys) + before->starts[slot], earlier,
                                plan.carried_from.get(), plan.carried_to.get());
  return plan;
}

Pass::Part plan_part(const Wanted& wanted, const Pass::Part* before) {
  const int64_t slots = std::ssize(wanted.front()->starts) - 1;
  Pass::Part part{.starts = {0}};
  int64_t keys = 0;
  for (const Request::Part* batch : wanted) {
    part.places.push_back(at::empty_like(batch->wanted, at::kInt));
    keys += batch->wanted.numel();
  }
  std::vector<SlotPlan> plans(slots);
  for_each_task(slots, keys,
                [&](int64_t slot) { plans[slot] = plan_slot(wanted, part.places, before, slot); });

  std::vector<int64_t> carried_starts{0};
  for (const SlotPlan& plan : plans) {
    part.starts.push_back(part.starts.back() + plan.rows);
    carried_starts.push_back(carried_starts.back() + plan.carried);
  }
  part.keys = at::empty({part.starts.back()}, at::kLong);
  part.hints = at::empty({part.starts.back()}, at::kInt);
  part.carried_from = at::empty({carried_starts.back()}, at::kLong);
  part.carried_to = at::empty({carried_starts.back()}, at::kLong);
  for_each_task(slots, keys, [&](int64_t slot) {
    const SlotPlan plan = std::move(plans[slot]);
    const auto start = static_cast<int32_t>(part.starts[slot]);
    std::copy_n(plan.keys.get(), plan.rows, data_of<int64_t>(part.keys) + start);
    for (size_t batch = 0; batch < wanted.size(); ++batch) {
      int32_t* const places = data_of<int32_t>(part.places[batch]);
      const std::vector<int64_t>& starts = wanted[batch]->starts;
      std::for_each(places + starts[slot], places + starts[slot + 1],
                    [start](int32_t& one) { one += start; });
    }
    if (before == nullptr) return;
    int64_t* const from = data_of<int64_t>(part.carried_from) + carried_starts[slot];
    int64_t* const to = data_of<int64_t>(part.carried_to) + carried_starts[slot];
    int32_t* const hints = data_of<int32_t>(part.hints);
    const int32_t* const earlier_hints = data_of<int32_t>(before->hints);
    for (int64_t i = 0; i < plan.carried; ++i) {
      from[i] = plan.carried_from[i] + before->starts[slot];
      to[i] = plan.carried_to[i] + start;
      hints[to[i]] = earlier_hints[from[i]];
    }
  });
  return part;
}

Shelf::Hint* hints_of(const Pass::Part& part) {
  return reinterpret_cast<Shelf::Hint*>(data_of<int32_t>(part.hints));
}

/// [size] bool, true at the `places`, which may be absent.
Tensor marked(const Tensor& places, int64_t size) {
  Tensor marks = at::zeros({size}, at::kBool);
  bool* const mark = data_of<bool>(marks);
  if (places.defined()) {
    for (const int64_t place : std::span(data_of<int64_t>(places), places.numel())) mark[place] = true;
  }
  return marks;
}

void copy_rows(const Tensor& target, const Tensor& to, const Tensor& source, const Tensor& from) {
  if (!target.is_cpu()) {
    target.index_copy_(0, to.to(target.device()), source.index_select(0, from.to(target.device())));
    return;
  }
  const int64_t size = target.size(1);
  at::parallel_for(0, to.numel(), 4096, [&](int64_t first, int64_t end) {
    const int64_t* const to_places = data_of<int64_t>(to);
    const int64_t* const from_places = data_of<int64_t>(from);
    float* const targets = words_of(target);
    const float* const sources = words_of(source);
    for (int64_t i = first; i < end; ++i) {
      __builtin_prefetch(sources + from_places[std::min(i + 16, end - 1)] * size);
      __builtin_prefetch(targets + to_places[std::min(i + 16, end - 1)] * size);
      std::memcpy(targets + to_places[i] * size, sources + from_places[i] * size, size * sizeof(float));
    }
  });
}

}  // namespace

int64_t Pass::number_of(const Request& request) const {
  const auto found =
      std::find_if(requests.begin(), requests.end(), [&](auto& one) { return one.get() == &request; });
  return found == requests.end() ? -1 : found - requests.begin();
}

int64_t Pass::rows() const {
  int64_t rows = 0;
  for (const Part& part : parts) rows += part.keys.numel();
  return rows;
}

int64_t Pass::carried_rows() const {
  int64_t rows = 0;
  for (const Part& part : parts) rows += part.carried_to.numel();
  return rows;
}

Pass plan_pass(Requests requests, const Pass& before, const std::vector<SlotGroup>& groups,
               int64_t most_bytes) {
  // Places are int32.
  const auto count_keys = [&] {
    int64_t keys = 0;
    for (const auto& request : requests) {
      for (const Request::Part& part : request->parts) keys += part.wanted.numel();
    }
    return keys;
  };
  while (requests.size() > 1 && count_keys() > INT32_MAX / 2) requests.pop_back();
  for (;;) {
    Pass pass{requests};
    int64_t bytes = 0;
    for (size_t group = 0; group < groups.size(); ++group) {
      Wanted wanted;
      for (const auto& request : requests) wanted.push_back(&request->parts[group]);
      pass.parts.push_back(plan_part(wanted, before.parts.empty() ? nullptr : &before.parts[group]));
      bytes += pass.parts.back().keys.numel() * groups[group].layout.bytes();
    }
    if (bytes <= most_bytes || requests.size() == 1) return pass;
    requests.resize(std::max<int64_t>(std::ssize(requests) * most_bytes / bytes, 1));
  }
}

void fetch_rows(Pass& pass, const std::vector<SlotGroup>& groups, Store& store, const Rule* rule) {
  for (size_t number = 0; number < groups.size(); ++number) {
    const SlotGroup& group = groups[number];
    Pass::Part& part = pass.parts[number];
    const int64_t count = part.keys.numel();
    const int64_t size = group.layout.size;
    if (part.memory) {
      part.memory->resize(count * size * sizeof(float));
      part.rows = at::from_blob(
          part.memory->data(), {count, size}, [held = part.memory](void*) {}, at::kInt);
    } else {
      part.rows = at::empty({count, size}, at::dtype(at::kInt).pinned_memory(group.columns.is_cuda()));
    }
    const Tensor carried = marked(part.carried_to, count);
    const auto* const keys = reinterpret_cast<const uint64_t*>(data_of<int64_t>(part.keys));
    for_each_task(group.size(), count, [&](int64_t slot) {
      const int64_t first = part.starts[slot];
      store.fetch(group.slots[slot], {keys + first, keys + part.starts[slot + 1]},
                  data_of<bool>(carried) + first, rule, words_of(part.rows) + first * size,
                  hints_of(part) + first);
    });
  }
}

void move_to_device(Pass& pass, const Pass& before, at::Device device) {
  for (size_t group = 0; group < pass.parts.size(); ++group) {
    Pass::Part& part = pass.parts[group];
    part.rows = part.rows.to(device);
    for (Tensor& places : part.places) places = places.to(device);
    if (part.carried_to.numel() > 0) {
      copy_rows(part.rows, part.carried_to, before.parts[group].rows, part.carried_from);
    }
  }
}

void store_rows(const Pass::Part& part, const Tensor& rows, const Tensor& skipped, const SlotGroup& group,
                Store& store) {
  const Tensor marks = marked(skipped, rows.size(0));
  float* const words = words_of(rows);
  const int64_t size = group.layout.size;
  for_each_task(group.size(), rows.size(0), [&](int64_t slot) {
    const int64_t first = part.starts[slot];
    store.put(group.slots[slot], {words + first * size, words + part.starts[slot + 1] * size},
              data_of<bool>(marks) + first, hints_of(part) + first);
  });
}

}  // namespace burnish::sparse
