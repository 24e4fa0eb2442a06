// The operators' CPU kernels. They are bound by memory latency, so they all prefetch. In most of them a
// thread works on one slot at a time.

#include <ATen/Parallel.h>

#include <cstring>
#include <numeric>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "burnish/core/numbers.h"
#include "burnish/sparse/key_indexer.h"
#include "burnish/sparse/operators.h"
#include "burnish/sparse/threads.h"

namespace burnish::sparse {
namespace cpu {
namespace {

constexpr int64_t line_floats = 16;

#ifdef __x86_64__
/// FMA is not enabled, so the results are the same to the bit as without AVX2.
template <typename Body, typename Size>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(const Body& body, Size size) {
  body(size);
}
#endif

/// Calls `body` with `size`. A size among `Common` is passed as a compile-time constant, so that loops over
/// it become a few vector instructions.
template <int... Common, typename Body>
void with_size(int size, const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    const bool is_common =
        ((size == Common && (run_with_avx2(body, std::integral_constant<int, Common>()), true)) || ...);
    if (!is_common) run_with_avx2(body, size);
    return;
  }
#endif
  body(size);
}

/// A `Locality` of 2 prefetches only into the L2 cache, which allows more outstanding misses.
template <int Locality = 3>
void prefetch_floats(const float* first, int64_t size) {
  for (int64_t at = 0; at < size - 1; at += line_floats) __builtin_prefetch(first + at, 0, Locality);
  __builtin_prefetch(first + size - 1, 0, Locality);
}

UniqueKeys deduplicate(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots) {
  const int64_t runs = std::ssize(bounds) - 1;
  std::vector<int64_t> slot_offsets(slots + 1);
  for (int64_t run = 0; run < runs; ++run) slot_offsets[run % slots + 1] += bounds[run + 1] - bounds[run];
  std::partial_sum(slot_offsets.begin(), slot_offsets.end(), slot_offsets.begin());

  UniqueKeys unique{.starts = std::vector<int64_t>(slots + 1), .index = at::empty_like(keys, at::kInt)};
  const Tensor found = at::empty_like(keys);
  int32_t* const index = data_of<int32_t>(unique.index);
  for_each_task(slots, keys.numel(), [&](int64_t slot) {
    KeyIndexer indexer(slot_offsets[slot + 1] - slot_offsets[slot],
                       data_of<int64_t>(found) + slot_offsets[slot]);
    for (int64_t run = slot; run < runs; run += slots) {
      indexer.add(data_of<int64_t>(keys) + bounds[run], bounds[run + 1] - bounds[run], index + bounds[run]);
    }
    unique.starts[slot + 1] = indexer.size();
  });

  std::vector<int64_t>& starts = unique.starts;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  unique.keys = keys.new_empty({starts.back()});
  for_each_task(slots, keys.numel(), [&](int64_t slot) {
    const auto start = static_cast<int32_t>(starts[slot]);
    std::copy_n(data_of<int64_t>(found) + slot_offsets[slot], starts[slot + 1] - start,
                data_of<int64_t>(unique.keys) + start);
    for (int64_t run = slot; run < runs; run += slots) {
      std::for_each(index + bounds[run], index + bounds[run + 1], [start](int32_t& one) { one += start; });
    }
  });
  return unique;
}

/// One slot's bags.
struct SlotBags {
  const int32_t* offsets;
  const int32_t* index;
  int64_t first_bag;
  int64_t column;
  bool mean_pooling;

  SlotBags(const Bags& bags, int64_t slot)
      : offsets(data_of<int32_t>(bags.offsets)),
        index(data_of<int32_t>(bags.index)),
        first_bag(slot * bags.examples),
        column(data_of<int32_t>(bags.columns)[slot]),
        mean_pooling(bags.mean_pooling) {}

  int64_t start(int64_t example) const {
    return offsets != nullptr ? offsets[first_bag + example] : first_bag + example;
  }
  float weight(int64_t keys) const { return mean_pooling && keys > 1 ? 1 / static_cast<float>(keys) : 1; }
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

/// Pools a range of examples.
struct Pooling {
  const std::vector<SlotBags>& slots;
  const float* source;
  int64_t source_stride;
  const int32_t* row_indices;
  float* output;
  int64_t output_stride;

  const float* values_of(const SlotBags& bags, int64_t key) const {
    return source + row_indices[bags.index[key]] * source_stride;
  }

  /// The fast path for bags of exactly one key. For each tile of examples it finds the rows by slot, then
  /// copies them by example.
  template <typename Size>
  void copy(int64_t first, int64_t end, Size size) const {
    constexpr int64_t tile = 64;
    constexpr int64_t prefetch_distance = 48;
    const int64_t count = std::ssize(slots);
    const int64_t stride = output_stride;
    const int64_t examples_ahead = divide_up(prefetch_distance, count);
    std::vector<const float*> found(tile * count + prefetch_distance, source);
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
          prefetch_floats(row[prefetch_distance], size);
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
/// Whether non-temporal stores apply: each bag has one key, its values fill whole cache lines, and the output
/// is too large for the caches.
bool can_stream(const Bags& bags, const std::vector<SlotBags>& slots, const Tensor& output) {
  constexpr size_t min_bytes = 8 << 20;
  const auto is_aligned = [](const SlotBags& slot) { return slot.column % line_floats == 0; };
  return !bags.offsets.defined() && output.nbytes() >= min_bytes && bags.values % line_floats == 0 &&
         output.stride(0) % line_floats == 0 && output.storage_offset() == 0 &&
         bags.slots() >= at::get_num_threads() && std::all_of(slots.begin(), slots.end(), is_aligned);
}

/// Gathers a slot's unique rows, then writes the output with non-temporal stores, which avoid reading each
/// line first.
void stream_slot(const Bags& bags, int64_t slot, const Pooling& pooling) {
  const int64_t first = bags.starts[slot];
  const int64_t end = bags.starts[slot + 1];
  const auto memory = std::make_unique_for_overwrite<float[]>((end - first) * bags.values);
  with_size<16, 32, 64>(static_cast<int>(bags.values), [&](auto size) {
    // Use local copies, because the compiler must assume that a store can alias anything else.
    const Pooling in = pooling;
    const SlotBags own = in.slots[slot];
    const int64_t examples = bags.examples;
    float* const gathered = memory.get();
    const auto row_of = [&](int64_t key) { return in.source + in.row_indices[key] * in.source_stride; };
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

void pool(const Bags& bags, const Tensor& source, const Tensor& row_indices, const Tensor& output) {
  const std::vector<SlotBags> slots = slot_bags(bags);
  const Pooling pooling{slots,
                        data_of<float>(source),
                        source.stride(0),
                        data_of<int32_t>(row_indices),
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

/// Computes the `sums` of one slot's keys, which are small enough to stay in the core's cache.
void merge_slot(const Bags& all, int64_t slot, const PooledGradient& grad_output, float* sums) {
  std::fill_n(sums, (all.starts[slot + 1] - all.starts[slot]) * (all.values + num_counts), 0.0F);
  with_size<8, 9, 16, 17, 32, 64>(static_cast<int>(all.values), [&](auto size) {
    const SlotBags bags(all, slot);
    const int64_t first = all.starts[slot];
    const int64_t examples = all.examples;
    const float* const gradient = data_of<float>(grad_output.gradient) + bags.column;
    const float* const clicked = data_of<float>(grad_output.clicks);
    const int64_t stride = grad_output.gradient.stride(0);
    const float scale = grad_output.scale;
    for (int64_t example = 0; example < examples; ++example) {
      prefetch_floats(gradient + std::min(example + 32, examples - 1) * stride, size);
      const std::array<float, num_counts> counted{1, clicked != nullptr ? clicked[example] : 0};
      const auto add = [&](int64_t key, float weight) {
        float* const sum = sums + (bags.index[key] - first) * (size + num_counts);
        add_scaled(sum, gradient + example * stride, weight, size);
        add_scaled(sum + size, counted.data(), 1, int{num_counts});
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

/// `sums` points to the sums of the key `first`.
void update_rows(const UpdateTarget& target, int64_t first, int64_t end, const float* sums) {
  with_size<8, 16, 32, 64>(target.layout.width(), [&](auto width) {
    const OptimizerArgs args = target.args;
    const Layout layout = target.layout;
    float* const rows = words_of(target.rows);
    const int32_t* const row_indices = data_of<int32_t>(target.row_indices);
    for (int64_t key = first; key < end; ++key) {
      prefetch_floats(rows + int64_t{row_indices[std::min(key + 16, end - 1)]} * layout.size, layout.size);
      update_row(SingleThread(), args, layout, width, rows + int64_t{row_indices[key]} * layout.size,
                 sums + (key - first) * (layout.values() + num_counts));
    }
  });
}

Tensor merge_gradients(const Bags& bags, const PooledGradient& grad_output) {
  Tensor sums = grad_output.gradient.new_empty({bags.num_unique(), bags.values + num_counts});
  for_each_task(bags.slots(), bags.index.numel(), [&](int64_t slot) {
    merge_slot(bags, slot, grad_output, data_of<float>(sums) + bags.starts[slot] * sums.size(1));
  });
  return sums;
}

void update(const UpdateTarget& target, const Tensor& sums) {
  at::parallel_for(0, sums.size(0), 2048, [&](int64_t first, int64_t end) {
    update_rows(target, first, end, data_of<float>(sums) + first * sums.size(1));
  });
}

void backward_and_update(const UpdateTarget& target, const Bags& bags, const PooledGradient& grad_output) {
  for_each_task(bags.slots(), bags.index.numel(), [&](int64_t slot) {
    const int64_t first = bags.starts[slot];
    const int64_t end = bags.starts[slot + 1];
    const auto sums = std::make_unique_for_overwrite<float[]>((end - first) * (bags.values + num_counts));
    merge_slot(bags, slot, grad_output, sums.get());
    update_rows(target, first, end, sums.get());
  });
}

}  // namespace
}  // namespace cpu

const Operators cpu_operators{cpu::deduplicate, cpu::pool, cpu::merge_gradients, cpu::update,
                              cpu::backward_and_update};

}  // namespace burnish::sparse
