#include "burnish/sparse/working_set.h"

#include <cstring>
#include <numeric>

#include "burnish/sparse/key_indexer.h"
#include "burnish/sparse/threads.h"

namespace burnish::sparse {
namespace {

/// The unique and the reused keys of one slot. Indices are relative to the slot.
struct SlotPlan {
  std::unique_ptr<int64_t[]> keys;
  std::unique_ptr<int32_t[]> reused_from;
  std::unique_ptr<int32_t[]> reused_to;
  int64_t rows = 0;
  int64_t reused = 0;
};

using BatchParts = std::vector<const LookupRequest::Part*>;

SlotPlan plan_slot(const BatchParts& batches, const std::vector<Tensor>& row_indices,
                   const WorkingSet::Part* previous, int64_t slot) {
  int64_t total_keys = 0;
  for (const LookupRequest::Part* part : batches) total_keys += part->starts[slot + 1] - part->starts[slot];
  SlotPlan plan{std::make_unique_for_overwrite<int64_t[]>(total_keys)};
  KeyIndexer indexer(total_keys, plan.keys.get());
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    const int64_t first = batches[batch]->starts[slot];
    indexer.add(data_of<int64_t>(batches[batch]->local_keys) + first,
                batches[batch]->starts[slot + 1] - first, data_of<int32_t>(row_indices[batch]) + first);
  }
  plan.rows = indexer.size();
  if (previous == nullptr) return plan;
  const int64_t earlier = previous->starts[slot + 1] - previous->starts[slot];
  plan.reused_from = std::make_unique_for_overwrite<int32_t[]>(earlier);
  plan.reused_to = std::make_unique_for_overwrite<int32_t[]>(earlier);
  plan.reused = indexer.find(data_of<int64_t>(previous->keys) + previous->starts[slot], earlier,
                             plan.reused_from.get(), plan.reused_to.get());
  return plan;
}

WorkingSet::Part plan_part(const BatchParts& batches, const WorkingSet::Part* previous) {
  const int64_t slots = std::ssize(batches.front()->starts) - 1;
  WorkingSet::Part part{.starts = {0}};
  int64_t keys = 0;
  for (const LookupRequest::Part* batch : batches) {
    part.row_indices.push_back(at::empty_like(batch->local_keys, at::kInt));
    keys += batch->local_keys.numel();
  }
  std::vector<SlotPlan> plans(slots);
  for_each_task(slots, keys,
                [&](int64_t slot) { plans[slot] = plan_slot(batches, part.row_indices, previous, slot); });

  std::vector<int64_t> reused_starts{0};
  for (const SlotPlan& plan : plans) {
    part.starts.push_back(part.starts.back() + plan.rows);
    reused_starts.push_back(reused_starts.back() + plan.reused);
  }
  part.keys = at::empty({part.starts.back()}, at::kLong);
  part.hints = at::empty({part.starts.back()}, at::kInt);
  part.reused_from = at::empty({reused_starts.back()}, at::kLong);
  part.reused_to = at::empty({reused_starts.back()}, at::kLong);
  for_each_task(slots, keys, [&](int64_t slot) {
    const SlotPlan plan = std::move(plans[slot]);
    const auto start = static_cast<int32_t>(part.starts[slot]);
    std::copy_n(plan.keys.get(), plan.rows, data_of<int64_t>(part.keys) + start);
    for (size_t batch = 0; batch < batches.size(); ++batch) {
      int32_t* const row_indices = data_of<int32_t>(part.row_indices[batch]);
      const std::vector<int64_t>& starts = batches[batch]->starts;
      std::for_each(row_indices + starts[slot], row_indices + starts[slot + 1],
                    [start](int32_t& one) { one += start; });
    }
    if (previous == nullptr) return;
    int64_t* const from = data_of<int64_t>(part.reused_from) + reused_starts[slot];
    int64_t* const to = data_of<int64_t>(part.reused_to) + reused_starts[slot];
    int32_t* const hints = data_of<int32_t>(part.hints);
    const int32_t* const earlier_hints = data_of<int32_t>(previous->hints);
    for (int64_t i = 0; i < plan.reused; ++i) {
      from[i] = plan.reused_from[i] + previous->starts[slot];
      to[i] = plan.reused_to[i] + start;
      hints[to[i]] = earlier_hints[from[i]];
    }
  });
  return part;
}

HashTable::Hint* hints_of(const WorkingSet::Part& part) {
  return reinterpret_cast<HashTable::Hint*>(data_of<int32_t>(part.hints));
}

/// Returns a [size] bool mask that is true at `row_indices`, which may be undefined.
Tensor index_mask(const Tensor& row_indices, int64_t size) {
  Tensor marks = at::zeros({size}, at::kBool);
  bool* const mark = data_of<bool>(marks);
  if (row_indices.defined()) {
    for (const int64_t place : std::span(data_of<int64_t>(row_indices), row_indices.numel()))
      mark[place] = true;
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
    const int64_t* const to_indices = data_of<int64_t>(to);
    const int64_t* const from_indices = data_of<int64_t>(from);
    float* const targets = words_of(target);
    const float* const sources = words_of(source);
    for (int64_t i = first; i < end; ++i) {
      __builtin_prefetch(sources + from_indices[std::min(i + 16, end - 1)] * size);
      __builtin_prefetch(targets + to_indices[std::min(i + 16, end - 1)] * size);
      std::memcpy(targets + to_indices[i] * size, sources + from_indices[i] * size, size * sizeof(float));
    }
  });
}

}  // namespace

int64_t WorkingSet::index_of(const LookupRequest& request) const {
  const auto found =
      std::find_if(requests.begin(), requests.end(), [&](auto& one) { return one.get() == &request; });
  return found == requests.end() ? -1 : found - requests.begin();
}

int64_t WorkingSet::rows() const {
  int64_t rows = 0;
  for (const Part& part : parts) rows += part.keys.numel();
  return rows;
}

int64_t WorkingSet::reused_rows() const {
  int64_t rows = 0;
  for (const Part& part : parts) rows += part.reused_to.numel();
  return rows;
}

WorkingSet plan_working_set(LookupRequests requests, const WorkingSet& previous,
                            const std::vector<SlotGroup>& groups, int64_t max_bytes) {
  // Row indices must fit an int32.
  const auto count_keys = [&] {
    int64_t keys = 0;
    for (const auto& request : requests) {
      for (const LookupRequest::Part& part : request->parts) keys += part.local_keys.numel();
    }
    return keys;
  };
  while (requests.size() > 1 && count_keys() > INT32_MAX / 2) requests.pop_back();
  for (;;) {
    WorkingSet working_set{requests};
    int64_t bytes = 0;
    for (size_t group = 0; group < groups.size(); ++group) {
      BatchParts batches;
      for (const auto& request : requests) batches.push_back(&request->parts[group]);
      working_set.parts.push_back(
          plan_part(batches, previous.parts.empty() ? nullptr : &previous.parts[group]));
      bytes += working_set.parts.back().keys.numel() * groups[group].layout.bytes();
    }
    if (bytes <= max_bytes || requests.size() == 1) return working_set;
    requests.resize(std::max<int64_t>(std::ssize(requests) * max_bytes / bytes, 1));
  }
}

void fetch_rows(WorkingSet& working_set, const std::vector<SlotGroup>& groups, Store& store,
                const OptimizerArgs* args) {
  for (size_t number = 0; number < groups.size(); ++number) {
    const SlotGroup& group = groups[number];
    WorkingSet::Part& part = working_set.parts[number];
    const int64_t count = part.keys.numel();
    const int64_t size = group.layout.size;
    if (part.memory) {
      part.memory->resize(count * size * sizeof(float));
      part.rows = at::from_blob(
          part.memory->data(), {count, size}, [held = part.memory](void*) {}, at::kInt);
    } else {
      part.rows = at::empty({count, size}, at::dtype(at::kInt).pinned_memory(group.columns.is_cuda()));
    }
    const Tensor reused = index_mask(part.reused_to, count);
    const auto* const keys = reinterpret_cast<const uint64_t*>(data_of<int64_t>(part.keys));
    for_each_task(group.size(), count, [&](int64_t slot) {
      const int64_t first = part.starts[slot];
      store.fetch(group.slots[slot], {keys + first, keys + part.starts[slot + 1]},
                  data_of<bool>(reused) + first, args, words_of(part.rows) + first * size,
                  hints_of(part) + first);
    });
  }
}

void move_to_device(WorkingSet& working_set, const WorkingSet& previous, at::Device device) {
  for (size_t group = 0; group < working_set.parts.size(); ++group) {
    WorkingSet::Part& part = working_set.parts[group];
    part.rows = part.rows.to(device);
    for (Tensor& row_indices : part.row_indices) row_indices = row_indices.to(device);
    if (part.reused_to.numel() > 0) {
      copy_rows(part.rows, part.reused_to, previous.parts[group].rows, part.reused_from);
    }
  }
}

void write_back_rows(const WorkingSet::Part& part, const Tensor& rows, const Tensor& skipped,
                     const SlotGroup& group, Store& store) {
  const Tensor marks = index_mask(skipped, rows.size(0));
  float* const words = words_of(rows);
  const int64_t size = group.layout.size;
  for_each_task(group.size(), rows.size(0), [&](int64_t slot) {
    const int64_t first = part.starts[slot];
    store.put(group.slots[slot], {words + first * size, words + part.starts[slot + 1] * size},
              data_of<bool>(marks) + first, hints_of(part) + first);
  });
}

}  // namespace burnish::sparse
