#include "burnish/sparse/pass.h"

#include <cstring>

#include "burnish/sparse/threads.h"

namespace burnish::sparse {
namespace {

/// Keys of the same slots from several places, deduplicated together.
class KeyUnion {
 public:
  void add(const Tensor& keys, const std::vector<int64_t>& starts) {
    const int64_t first = bounds_.back();
    for (size_t slot = 1; slot < starts.size(); ++slot) bounds_.push_back(first + starts[slot]);
    slots_ = std::ssize(starts) - 1;
    keys_.push_back(keys);
    sizes_.push_back(keys.numel());
  }

  Distinct find() const { return cpu_operators.deduplicate(at::cat(keys_), bounds_, slots_); }
  std::vector<Tensor> split(const Tensor& index) const { return index.split_with_sizes(sizes_); }

 private:
  std::vector<Tensor> keys_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> bounds_{0};
  int64_t slots_ = 0;
};

Pass::Part plan_part(const Requests& requests, size_t group) {
  if (requests.size() == 1) {
    const Request::Part& only = requests.front()->parts[group];
    return {only.wanted, only.starts, {at::arange(only.wanted.numel(), at::kInt)}};
  }
  KeyUnion all;
  for (const auto& request : requests) all.add(request->parts[group].wanted, request->parts[group].starts);
  const Distinct distinct = all.find();
  return {distinct.keys, distinct.starts, all.split(distinct.index)};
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
      __builtin_prefetch(sources + from_places[std::min(i + 8, end - 1)] * size);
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
  for (const Part& part : parts) rows += part.carried_to.defined() ? part.carried_to.numel() : 0;
  return rows;
}

Pass plan_pass(Requests requests, const std::vector<SlotGroup>& groups, int64_t most_bytes) {
  // Places are int32, here and where two passes are compared.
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
      pass.parts.push_back(plan_part(requests, group));
      bytes += pass.parts.back().keys.numel() * groups[group].layout.size * int64_t{sizeof(float)};
    }
    if (bytes <= most_bytes || requests.size() == 1) return pass;
    requests.resize(std::max<int64_t>(std::ssize(requests) * most_bytes / bytes, 1));
  }
}

void find_carried(Pass& pass, const Pass& before) {
  for (size_t group = 0; group < before.parts.size(); ++group) {
    Pass::Part& part = pass.parts[group];
    KeyUnion both;
    both.add(before.parts[group].keys, before.parts[group].starts);
    both.add(part.keys, part.starts);
    const Distinct distinct = both.find();
    // The CPU's kernel numbers a slot's keys as they first come, so the earlier pass's keep their order.
    const int32_t* const numbers = data_of<int32_t>(both.split(distinct.index)[1]);
    const std::vector<int64_t>& earlier = before.parts[group].starts;
    const Tensor places = at::empty({2, part.keys.numel()}, at::kLong);
    int64_t* const from = data_of<int64_t>(places);
    int64_t* const to = from + places.size(1);
    int64_t found = 0;
    for (size_t slot = 0; slot + 1 < earlier.size(); ++slot) {
      for (int64_t row = part.starts[slot]; row < part.starts[slot + 1]; ++row) {
        from[found] = numbers[row] - distinct.starts[slot] + earlier[slot];
        to[found] = row;
        found += from[found] < earlier[slot + 1] ? 1 : 0;
      }
    }
    part.carried_from = places[0].narrow(0, 0, found).clone();
    part.carried_to = places[1].narrow(0, 0, found).clone();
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
                  data_of<bool>(carried) + first, rule, words_of(part.rows) + first * size);
    });
  }
}

void move_to_device(Pass& pass, const Pass& before, at::Device device) {
  for (size_t group = 0; group < pass.parts.size(); ++group) {
    Pass::Part& part = pass.parts[group];
    part.rows = part.rows.to(device);
    for (Tensor& places : part.places) places = places.to(device);
    if (part.carried_to.defined()) {
      copy_rows(part.rows, part.carried_to, before.parts[group].rows, part.carried_from);
    }
  }
}

void store_rows(const Tensor& rows, const std::vector<int64_t>& starts, const Tensor& skipped,
                const SlotGroup& group, Store& store) {
  const Tensor marks = marked(skipped, rows.size(0));
  float* const words = words_of(rows);
  const int64_t size = group.layout.size;
  for_each_task(group.size(), rows.size(0), [&](int64_t slot) {
    store.put(group.slots[slot], {words + starts[slot] * size, words + starts[slot + 1] * size},
              data_of<bool>(marks) + starts[slot]);
  });
}

}  // namespace burnish::sparse
