// The operators' CPU kernels. They wait for memory more than they compute, so each asks early for what it
// will need, and a thread mostly takes a slot at a time.

#include <ATen/Parallel.h>

#include <cstring>
#include <numeric>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "burnish/core/numbers.h"
#include "burnish/sparse/numbering.h"
#include "burnish/sparse/operators.h"
#include "burnish/sparse/threads.h"

namespace burnish::sparse {
namespace cpu {
namespace {

constexpr int64_t line_floats = 16;

#ifdef __x86_64__
/// With no fused multiply-add, so that the bits are the same without it.
template <typename Body, typename Size>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(const Body& body, Size size) {
  body(size);
}
#endif

/// Calls `body` with `size`. A usual one is a constant, so that loops over it become a few vector operations.
template <int... Usual, typename Body>
void with_size(int size, const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    const bool is_usual =
        ((size == Usual && (run_with_avx2(body, std::integral_constant<int, Usual>()), true)) || ...);
    if (!is_usual) run_with_avx2(body, size);
    return;
  }
#endif
  body(size);
}

/// With a `Locality` of 2 they come as far as the second cache, which can wait for more lines at once.
template <int Locality = 3>
void prefetch_floats(const float* first, int64_t size) {
  for (int64_t at = 0; at < size - 1; at += line_floats) __builtin_prefetch(first + at, 0, Locality);
  __builtin_prefetch(first + size - 1, 0, Locality);
}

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

std::vector<SlotBags> slot_bags(const Bags& bags) {
  std::vector<SlotBags> slots;
  slots.reserve(bags.slots());
  for (int64_t slot = 0; slot < bags.slots(); ++slot) slots.emplace_back(bags, slot);
  return slots;
}

/// Pools some examples.
struct Pooling {
  const std::vector<SlotBags>& slots;
  const float* source;
  int64_t source_stride;
  const int32_t* places;
  float* output;
  int64_t output_stride;

  const float* values_of(const SlotBags& bags, int64_t key) const {
    return source + places[bags.index[key]] * source_stride;
  }

  /// Where each bag has one key. It finds a tile's rows slot by slot, and copies them example by example.
  template <typename Size>
  void copy(int64_t first, int64_t end, Size size) const {
    constexpr int64_t tile = 64;
    constexpr int64_t lead = 48;
    const int64_t count = std::ssize(slots);
    const int64_t stride = output_stride;
    const int64_t examples_ahead = divide_up(lead, count);
    std::vector<const float*> found(tile * count + lead, source);
    for (int64_t start = first; start < end; start += tile) {
      const int64_t examples = std::min(tile, end - start);
      for (int64_t slot = 0; slot < count; ++slot) {
        const int64_t key = slots[slot].first_bag + start;
        for (int64_t i = 0; i < examples; ++i) found[i * count + slot] = values_of(slots[slot], key + i);
      }
      const float* const* row = found.data();
      for (int64_t example = start; example < start + examples; ++example) {
        float* const pooled = output + example * stride;
        const float* const ahead = output + std::min(example + examples_ahead, end - 1) * stride;
        for (const SlotBags& bags : slots) {
          prefetch_floats(row[lead], size);
          __builtin_prefetch(ahead + bags.column);
          std::memcpy(pooled + bags.column, *row++, size * sizeof(float));
        }
      }
    }
  }

  template <typename Size>
  void add(int64_t first, int64_t end, Size size) const {
    for (int64_t example = first; example < end; ++example) {
      for (const SlotBags& bags : slots) {
        const int64_t start = bags.start(example);
        const int64_t stop = bags.start(example + 1);
        const int64_t last_key = bags.start(end) - 1;
        const float weight = bags.weight(stop - start);
        float* const sum = output + example * output_stride + bags.column;
        std::fill_n(sum, static_cast<int>(size), 0.0F);
        for (int64_t key = start; key < stop; ++key) {
          prefetch_floats(values_of(bags, std::min(key + 8, last_key)), size);
          add_scaled(sum, values_of(bags, key), weight, size);
        }
      }
    }
  }
};

#ifdef __x86_64__
/// Whether each bag is one key that fills whole cache lines, of an output that the caches cannot keep.
bool can_stream(const Bags& bags, const std::vector<SlotBags>& slots, const Tensor& output) {
  constexpr size_t least_bytes = 8 << 20;
  const auto is_aligned = [](const SlotBags& slot) { return slot.column % line_floats == 0; };
  return !bags.offsets.defined() && output.nbytes() >= least_bytes && bags.values % line_floats == 0 &&
         output.stride(0) % line_floats == 0 && output.storage_offset() == 0 &&
         bags.slots() >= at::get_num_threads() && std::all_of(slots.begin(), slots.end(), is_aligned);
}

/// Gathers a slot's distinct rows, then writes past the caches, which spares reading each line first.
void stream_slot(const Bags& bags, int64_t slot, const Pooling& pooling) {
  const int64_t first = bags.starts[slot];
  const int64_t end = bags.starts[slot + 1];
  const auto memory = std::make_unique_for_overwrite<float[]>((end - first) * bags.values);
  with_size<16, 32, 64>(static_cast<int>(bags.values), [&](auto size) {
    // Copies, since the compiler must assume that a store changes anything else.
    const Pooling in = pooling;
    const SlotBags own = in.slots[slot];
    const int64_t examples = bags.examples;
    float* const gathered = memory.get();
    const auto row_of = [&](int64_t key) { return in.source + in.places[key] * in.source_stride; };
    for (int64_t key = first; key < end; ++key) {
      prefetch_floats<2>(row_of(std::min(key + 64, end - 1)), size);
      std::memcpy(gathered + (key - first) * size, row_of(key), size * sizeof(float));
    }
    for (int64_t example = 0; example < examples; ++example) {
      const float* const values = gathered + (own.index[own.first_bag + example] - first) * size;
      float* const pooled = in.output + example * in.output_stride + own.column;
      for (int i = 0; i < size; i += 4) _mm_stream_ps(pooled + i, _mm_loadu_ps(values + i));
    }
  });
  _mm_sfence();
}
#endif

void pool(const Bags& bags, const Tensor& source, const Tensor& places, const Tensor& output) {
  const std::vector<SlotBags> slots = slot_bags(bags);
  const Pooling pooling{slots,
                        data_of<float>(source),
                        source.stride(0),
                        data_of<int32_t>(places),
                        data_of<float>(output),
                        output.stride(0)};
#ifdef __x86_64__
  if (can_stream(bags, slots, output)) {
    return for_each_task(bags.slots(), bags.index.numel(),
                         [&](int64_t slot) { stream_slot(bags, slot, pooling); });
  }
#endif
  constexpr int64_t task_examples = 512;
  for_each_task(divide_up(bags.examples, task_examples), bags.index.numel(), [&](int64_t task) {
    const int64_t first = task * task_examples;
    const int64_t end = std::min(first + task_examples, bags.examples);
    with_size<8, 9, 16, 17, 32, 64>(static_cast<int>(bags.values), [&](auto size) {
      bags.offsets.defined() ? pooling.add(first, end, size) : pooling.copy(first, end, size);
    });
  });
}

/// Fills the `sums` of one slot's keys, which then stay in a core's cache.
void merge_slot(const Bags& all, int64_t slot, const Feedback& feedback, float* sums) {
  std::fill_n(sums, (all.starts[slot + 1] - all.starts[slot]) * (all.values + counts), 0.0F);
  with_size<8, 9, 16, 17, 32, 64>(static_cast<int>(all.values), [&](auto size) {
    const SlotBags bags(all, slot);
    const int64_t first = all.starts[slot];
    const int64_t examples = all.examples;
    const float* const gradient = data_of<float>(feedback.gradient) + bags.column;
    const float* const clicked = data_of<float>(feedback.clicks);
    const int64_t stride = feedback.gradient.stride(0);
    const float scale = feedback.scale;
    for (int64_t example = 0; example < examples; ++example) {
      prefetch_floats(gradient + std::min(example + 32, examples - 1) * stride, size);
      const std::array<float, counts> counted{1, clicked != nullptr ? clicked[example] : 0};
      const auto add = [&](int64_t key, float weight) {
        float* const sum = sums + (bags.index[key] - first) * (size + counts);
        add_scaled(sum, gradient + example * stride, weight, size);
        add_scaled(sum + size, counted.data(), 1, int{counts});
      };
      if (bags.offsets == nullptr) {
        add(bags.first_bag + example, scale);
        continue;
      }
      const int64_t start = bags.start(example);
      const int64_t stop = bags.start(example + 1);
      for (int64_t key = start; key < stop; ++key) add(key, bags.weight(stop - start) * scale);
    }
  });
}

/// `sums` start at the `first` key's.
void update_rows(const Target& target, int64_t first, int64_t end, const float* sums) {
  with_size<8, 16, 32, 64>(target.layout.width(), [&](auto width) {
    const Rule rule = target.rule;
    const Layout layout = target.layout;
    float* const rows = words_of(target.rows);
    const int32_t* const places = data_of<int32_t>(target.places);
    for (int64_t key = first; key < end; ++key) {
      prefetch_floats(rows + int64_t{places[std::min(key + 16, end - 1)]} * layout.size, layout.size);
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
