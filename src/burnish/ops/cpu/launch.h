#pragma once

// How operators hand tensors and threads to the kernels.

#include <ATen/Parallel.h>

#include "burnish/core/numbers.h"
#include "burnish/core/tensor.h"
#include "burnish/ops/cpu/kernels.h"

namespace burnish::ops::cpu {

/// Null for an absent tensor. It throws for a tensor on another device.
void* address_of(const Tensor& tensor);

template <typename T = float>
T* pointer(const Tensor& tensor) {
  return static_cast<T*>(address_of(tensor));
}

inline Array array(const Tensor& tensor) {
  return {address_of(tensor), tensor.defined() && tensor.scalar_type() == at::kBFloat16};
}

/// Throws unless all of the int64 `indices` are from 0 up to `limit`.
void require_within(std::string_view name, const Tensor& indices, int64_t limit);

/// Room for `count` floats or words, aligned to a cache line, until the thread's next call. Each thread keeps
/// its own, so a steady step neither allocates nor faults here.
void* scratch(int64_t count);

/// Shares rows of about `width` elements among the threads, unless there is too little work to pay for that.
template <typename Work>
void for_rows(int64_t rows, int64_t width, const Work& work) {
  constexpr int64_t least_elements = 16384;
  at::parallel_for(0, rows, divide_up(least_elements, std::max<int64_t>(width, 1)),
                   [&](int64_t first, int64_t last) {
                     work(Range{first, last});
                   });
}

template <typename Arguments>
void launch(void (*kernel)(const Arguments&, Range), const Arguments& arguments, int64_t rows,
            int64_t width) {
  for_rows(rows, width, [&](Range range) { kernel(arguments, range); });
}

/// Calls `work(block, range)` for blocks of `size` rows. Sums by block do not depend on the number of
/// threads.
template <typename Work>
void for_blocks(int64_t rows, int64_t size, int64_t width, const Work& work) {
  for_rows(divide_up(rows, size), size * width, [&](Range blocks) {
    for (int64_t block = blocks.first; block < blocks.last; ++block) {
      work(block, Range{block * size, std::min((block + 1) * size, rows)});
    }
  });
}

}  // namespace burnish::ops::cpu
