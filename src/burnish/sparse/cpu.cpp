// The operators' CPU kernels. A thread takes a slot at a time, whose keys and sums then stay in its cache.

#include <ATen/Parallel.h>

#include <bit>
#include <numeric>

#include "burnish/sparse/operators.h"
#include "burnish/sparse/threads.h"

namespace burnish::sparse {
namespace cpu {
namespace {

/// Calls `body` with `size`, as a constant if it is a usual one, so that loops over it are unrolled.
template <int... Usual, typename Body>
void with_size(int size, Body body) {
  const bool is_usual = ((size == Usual && (body(std::integral_constant<int, Usual>()), true)) || ...);
  if (!is_usual) body(size);
}

/// Numbers keys from 0 as they first come.
class Numbering {
 public:
  /// For at most `most` different keys, which it lists in `found`.
  Numbering(int64_t most, int64_t* found)
      : shift_(std::countl_zero(static_cast<uint64_t>(most + most / 2 + 1))),
        entries_(size_t{1} << (64 - shift_)),
        found_(found) {}

  int32_t size() const { return size_; }

  void add(const int64_t* keys, int64_t count, int32_t* numbers) {
    constexpr int64_t lead = 16;
    const uint64_t mask = entries_.size() - 1;
    int32_t* const entries = entries_.data();
    int32_t size = size_;
    for (int64_t i = 0; i < count; ++i) {
      if (i + lead < count) __builtin_prefetch(entries + home(keys[i + lead]));
      const int64_t key = keys[i];
      // A free entry reads as this key, so that whether it is new costs no branch.
      found_[size] = key;
      for (uint64_t at = home(key);; at = (at + 1) & mask) {
        const int32_t is_free = entries[at] == 0 ? 1 : 0;
        const int32_t number = entries[at] - 1 + (-is_free & (size + 1));
        if (found_[number] != key) continue;
        entries[at] = number + 1;
        numbers[i] = number;
        size += is_free;
        break;
      }
    }
    size_ = size;
  }

 private:
  uint64_t home(int64_t key) const { return derive_key(0, key) >> shift_; }

  int shift_;
  std::vector<int32_t> entries_;
  int64_t* found_;
  int32_t size_ = 0;
};

Distinct deduplicate(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots) {
  const int64_t runs = std::ssize(bounds) - 1;
  std::vector<int64_t> room(slots + 1);
  for (int64_t run = 0; run < runs; ++run) room[run % slots + 1] += bounds[run + 1] - bounds[run];
  std::partial_sum(room.begin(), room.end(), room.begin());

  Distinct distinct{.starts = std::vector<int64_t>(slots + 1), .index = at::empty_like(keys, at::kInt)};
  const Tensor found = at::empty_like(keys);
  int32_t* const index = data_of<int32_t>(distinct.index);
  for_each_task(slots, keys.numel(), [&](int64_t slot) {
    Numbering numbering(room[slot + 1] - room[slot], data_of<int64_t>(found) + room[slot]);
    for (int64_t run = slot; run < runs; run += slots) {
      numbering.add(data_of<int64_t>(keys) + bounds[run], bounds[run + 1] - bounds[run], index + bounds[run]);
    }
    distinct.starts[slot + 1] = numbering.size();
  });

  std::vector<int64_t>& starts = distinct.starts;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  distinct.keys = keys.new_empty({starts.back()});
  for_each_task(slots, keys.numel(), [&](int64_t slot) {
    const auto start = static_cast<int32_t>(starts[slot]);
    std::copy_n(data_of<int64_t>(found) + room[slot], starts[slot + 1] - start,
                data_of<int64_t>(distinct.keys) + start);
    for (int64_t run = slot; run < runs; run += slots) {
      std::for_each(index + bounds[run], index + bounds[run + 1], [start](int32_t& one) { one += start; });
    }
  });
  return distinct;
}

/// One slot's bags.
struct SlotBags {
  const int32_t* offsets;
  const int32_t* index;
  int64_t first_bag;
  int64_t column;
  bool takes_mean;

  SlotBags(const Bags& bags, int64_t slot)
      : offsets(data_of<int32_t>(bags.offsets)),
        index(data_of<int32_t>(bags.index)),
        first_bag(slot * bags.examples),
        column(data_of<int32_t>(bags.columns)[slot]),
        takes_mean(bags.takes_mean) {}

  int64_t start(int64_t example) const {
    return offsets != nullptr ? offsets[first_bag + example] : first_bag + example;
  }
  float weight(int64_t keys) const { return takes_mean && keys > 1 ? 1 / static_cast<float>(keys) : 1; }
};

template <typename Size>
void add_scaled(float* __restrict sum, const float* __restrict term, float scale, Size size) {
  for (int i = 0; i < size; ++i) sum[i] += scale * term[i];
}

template <typename Size>
void pool_examples(const SlotBags bags, int64_t first, int64_t end, const Tensor& source,
                   const int32_t* places, const Tensor& output, Size size) {
  const float* const values = data_of<float>(source);
  float* const pooled = data_of<float>(output) + bags.column;
  const int64_t stride = source.stride(0);
  const int64_t output_stride = output.stride(0);
  const int64_t last_key = bags.start(end) - 1;
  for (int64_t example = first; example < end; ++example) {
    const int64_t start = bags.start(example);
    const int64_t stop = bags.start(example + 1);
    const float weight = bags.weight(stop - start);
    float* __restrict sum = pooled + example * output_stride;
    if (start == stop) std::fill_n(sum, static_cast<int>(size), 0.0F);
    for (int64_t key = start; key < stop; ++key) {
      const float* ahead = values + places[bags.index[std::min(key + 16, last_key)]] * stride;
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + size - 1);
      const float* __restrict term = values + places[bags.index[key]] * stride;
      if (key > start) {
        add_scaled(sum, term, weight, size);
      } else {
        for (int i = 0; i < size; ++i) sum[i] = weight * term[i];
      }
    }
  }
}

void pool(const Bags& bags, const Tensor& source, const Tensor& places, const Tensor& output) {
  constexpr int64_t tile = 256;  // Examples whose output stays in the cache while every slot fills its part.
  for_each_task((bags.examples + tile - 1) / tile, bags.index.numel(), [&](int64_t number) {
    with_size<8, 9, 16, 17, 32>(static_cast<int>(bags.values), [&](auto size) {
      for (int64_t slot = 0; slot < bags.slots(); ++slot) {
        pool_examples({bags, slot}, number * tile, std::min((number + 1) * tile, bags.examples), source,
                      data_of<int32_t>(places), output, size);
      }
    });
  });
}

/// Fills the `sums` of one slot's keys.
void merge_slot(const Bags& all, int64_t slot, const Feedback& feedback, float* sums) {
  const SlotBags bags(all, slot);
  const int64_t first = all.starts[slot];
  const int64_t examples = all.examples;
  const float* const gradient = data_of<float>(feedback.gradient) + bags.column;
  const float* const clicked = data_of<float>(feedback.clicks);
  const int64_t stride = feedback.gradient.stride(0);
  const float scale = feedback.scale;
  std::fill_n(sums, (all.starts[slot + 1] - first) * (all.values + counts), 0.0F);
  with_size<8, 9, 16, 17, 32>(static_cast<int>(all.values), [&](auto size) {
    for (int64_t example = 0; example < examples; ++example) {
      const float* ahead = gradient + std::min(example + 24, examples - 1) * stride;
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + size - 1);
      const int64_t start = bags.start(example);
      const int64_t stop = bags.start(example + 1);
      const float weight = bags.weight(stop - start) * scale;
      const float click = clicked != nullptr ? clicked[example] : 0;
      for (int64_t key = start; key < stop; ++key) {
        float* sum = sums + (bags.index[key] - first) * (size + counts);
        add_scaled(sum, gradient + example * stride, weight, size);
        sum[size + shows] += 1;
        sum[size + clicks] += click;
      }
    }
  });
}

/// `sums` start at the `first` key's.
void update_rows(const Target& target, int64_t first, int64_t end, const float* sums) {
  const Rule rule = target.rule;
  const Layout layout = target.layout;
  float* const rows = words_of(target.rows);
  const int32_t* const places = data_of<int32_t>(target.places);
  with_size<8, 16, 32>(
      layout.width(), [&](auto width) __attribute__((flatten)) {
        for (int64_t key = first; key < end; ++key) {
          const float* ahead = rows + int64_t{places[std::min(key + 8, end - 1)]} * layout.size;
          __builtin_prefetch(ahead);
          __builtin_prefetch(ahead + layout.size - 1);
          update_row(Alone(), rule, layout, width, rows + int64_t{places[key]} * layout.size,
                     sums + (key - first) * (layout.values() + counts));
        }
      });
}

Tensor merge(const Bags& bags, const Feedback& feedback) {
  Tensor sums = feedback.gradient.new_empty({bags.distinct(), bags.values + counts});
  for_each_task(bags.slots(), bags.index.numel(), [&](int64_t slot) {
    merge_slot(bags, slot, feedback, data_of<float>(sums) + bags.starts[slot] * sums.size(1));
  });
  return sums;
}

void update(const Target& target, const Tensor& sums) {
  at::parallel_for(0, sums.size(0), 2048, [&](int64_t first, int64_t end) {
    update_rows(target, first, end, data_of<float>(sums) + first * sums.size(1));
  });
}

void learn(const Target& target, const Bags& bags, const Feedback& feedback) {
  for_each_task(bags.slots(), bags.index.numel(), [&](int64_t slot) {
    const int64_t first = bags.starts[slot];
    const int64_t end = bags.starts[slot + 1];
    const auto sums = std::make_unique_for_overwrite<float[]>((end - first) * (bags.values + counts));
    merge_slot(bags, slot, feedback, sums.get());
    update_rows(target, first, end, sums.get());
  });
}

}  // namespace
}  // namespace cpu

const Operators cpu_operators{cpu::deduplicate, cpu::pool, cpu::merge, cpu::update, cpu::learn};

}  // namespace burnish::sparse
