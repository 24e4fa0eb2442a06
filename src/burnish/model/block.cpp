#include "burnish/model/block.h"

#include "burnish/ops/rows.h"

namespace burnish {

BlockSizes& BlockSizes::operator+=(const BlockSizes& next) {
  if (input_bytes == 0) input_bytes = next.input_bytes;
  record_bytes += next.record_bytes;
  cache_bytes += next.cache_bytes;
  state_bytes += next.state_bytes;
  if (next.cache_bytes > 0)
    std::tie(cache_window, cache_shape) = std::tie(next.cache_window, next.cache_shape);
  base_flops += next.base_flops;
  recompute_flops = forward_flops + next.recompute_flops;
  forward_flops += next.forward_flops;
  weight_gradient_flops += next.weight_gradient_flops;
  if (next.largest_matrix[0] * next.largest_matrix[1] > largest_matrix[0] * largest_matrix[1])
    largest_matrix = next.largest_matrix;
  return *this;
}

BlockSizes BlockSizes::repeated(int64_t times) const {
  BlockSizes all;
  for (int64_t time = 0; time < times; ++time) all += *this;
  return all;
}

Tensor RowSelection::forward(const Batch& batch, const Tensor& tensor) const {
  const bool selects = outputs_only && batch.output_rows.defined() && tensor.defined();
  return selects ? tensor.index_select(0, batch.output_rows) : tensor;
}

Tensor RowSelection::backward(const Batch& batch, const Tensor& gradient) const {
  if (!outputs_only || !batch.output_rows.defined()) return gradient;
  const Tensor all =
      at::zeros({batch.tokens.size(0), gradient.size(1)}, gradient.options().dtype(at::kFloat));
  ops::add_rows(all, batch.output_rows, gradient.to(at::kFloat));
  return all.to(gradient.scalar_type());
}

}  // namespace burnish
