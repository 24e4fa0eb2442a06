#include "burnish/ops/rows.h"

#include <ATen/Parallel.h>

#include <cstring>

namespace burnish::ops {

void add_rows(const Tensor& destination, const Tensor& rows, const Tensor& source) {
  // index_add_ is nondeterministic on CUDA, and an accumulating index_put_ is nondeterministic on the CPU.
  if (!destination.is_cuda()) {
    destination.index_add_(0, rows, source);
    return;
  }
  Tensor target = destination;
  at::_index_put_impl_(target, {rows}, source, /*accumulate=*/true, /*unsafe=*/true);
}

void store_rows(const Tensor& destination, const Tensor& rows, const std::vector<Tensor>& sources) {
  if (!destination.is_cpu()) {
    destination.index_copy_(1, rows, at::stack(sources));
    return;
  }
  // On a CPU index_copy_ moves one element at a time.
  const int64_t row_bytes = destination.size(2) * destination.element_size();
  const int64_t* indices = rows.const_data_ptr<int64_t>();
  at::parallel_for(0, std::ssize(sources), 1, [&](int64_t first, int64_t end) {
    for (int64_t index = first; index < end; ++index) {
      auto* to = static_cast<char*>(destination.data_ptr()) + index * destination.size(1) * row_bytes;
      const auto* from = static_cast<const char*>(sources[index].const_data_ptr());
      for (int64_t row = 0; row < rows.numel(); ++row) {
        std::memcpy(to + indices[row] * row_bytes, from + row * row_bytes, row_bytes);
      }
    }
  });
}

}  // namespace burnish::ops
