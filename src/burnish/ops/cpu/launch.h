#pragma once

// Helpers that pass tensors to the CPU kernels and run them on ATen's threads.

#include <ATen/Parallel.h>

#include <atomic>

#include "burnish/core/numbers.h"
#include "burnish/core/tensor.h"
#include "burnish/ops/cpu/kernels.h"

namespace burnish::ops::cpu {

/// Returns null for an undefined tensor, and throws for a tensor that is not on the CPU.
void* address_of(const Tensor& tensor);

template <typename T = float>
T* pointer(const Tensor& tensor) {
  return static_cast<T*>(address_of(tensor));
}

inline Array array(const Tensor& tensor) {
  TORCH_CHECK(!tensor.defined() || tensor.scalar_type() != at::kHalf, "The CPU kernels take no float16");
  return {address_of(tensor), tensor.defined() && tensor.scalar_type() == at::kBFloat16};
}

/// Throws unless all of the int64 `indices` are in [0, limit).
void require_within(std::string_view name, const Tensor& indices, int64_t limit);

/// Returns a thread-local buffer of `count` floats or words, aligned to a cache line and valid until the
/// thread's next call. The buffer is reused, so in the steady state a step causes no allocation or page fault
/// here.
void* scratch(int64_t count);

/// Splits rows of about `width` elements among the threads. Small inputs run on one thread.
template <typename Work>
void for_rows(int64_t rows, int64_t width, const Work& work) {
  constexpr int64_t min_elements = 16384;
  at::parallel_for(0, rows, divide_up(min_elements, std::max<int64_t>(width, 1)),
                   [&](int64_t first, int64_t last) {
                     work(Range{first, last});
                   });
}

template <typename Arguments>
void launch(void (*kernel)(const Arguments&, Range), const Arguments& arguments, int64_t rows,
            int64_t width) {
  for_rows(rows, width, [&](Range range) { kernel(arguments, range); });
}

/// Calls `work(task)` for tasks of unequal sizes. Each thread takes the next one when it is free.
template <typename Work>
void for_tasks(int64_t count, const Work& work) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min<int64_t>(count, at::get_num_threads()), 1,
                   [&](int64_t /*first*/, int64_t /*last*/) {
                     for (int64_t task = next++; task < count; task = next++) work(task);
                   });
}

/// Calls `work(block, range)` for blocks of `size` rows. The blocks are fixed, so a sum that is formed per
/// block does not depend on the number of threads.
template <typename Work>
void for_blocks(int64_t rows, int64_t size, int64_t width, const Work& work) {
  for_rows(divide_up(rows, size), size * width, [&](Range blocks) {
    for (int64_t block = blocks.first; block < blocks.last; ++block) {
      work(block, Range{block * size, std::min((block + 1) * size, rows)});
    }
  });
}

}  // namespace burnish::ops::cpu
