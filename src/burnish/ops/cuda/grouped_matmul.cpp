#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops::cuda {
namespace {

template <typename T>
GroupedMatmul<T> product_of(const Tensor& left, const ExpertGroups& groups, const Tensor& out) {
  const Launcher on(left);
  return {.picks = on(groups.picks),
          .offsets = on(groups.offsets),
          .left = on(left),
          .out = on(out),
          .experts = static_cast<int>(groups.experts()),
          .inner = static_cast<int>(left.size(1)),
          .columns = static_cast<int>(out.size(1)),
          .picks_per_row = static_cast<int>(groups.picks.numel() / left.size(0))};
}

Grid grid_of(const ExpertGroups& groups, const Tensor& out) {
  return {groups.picks.numel() / product_tile + groups.experts(), divide_up(out.size(1), product_tile)};
}

}  // namespace

void grouped_matmul(const Tensor& left, const Tensor& right, const ExpertGroups& groups, const Tensor& out,
                    Write write) {
  const Launcher on(left);
  dispatch_dtype(left, [&]<typename T>(T) {
    GroupedMatmul<T> product = product_of<T>(left, groups, out);
    product.right = on.strided(right);
    product.expert_stride = right.stride(0);
    product.inner_stride = right.stride(1);
    product.column_stride = right.stride(2);
    product.adds = write == Write::add;
    on.launch(product, grid_of(groups, out));
  });
}

void quantized_grouped_matmul(const Tensor& left, const QuantizedExperts& right, const ExpertGroups& groups,
                              const Tensor& out) {
  const Launcher on(left);
  dispatch_dtype(left, [&]<typename T>(T) {
    on.launch(QuantizedGroupedMatmul<T>{.product = product_of<T>(left, groups, out),
                                        .weights = {right.weights.layout, on(right.weights.bytes)},
                                        .is_transposed = right.is_transposed},
              grid_of(groups, out));
  });
}

void grouped_weight_gradient(const Tensor& left, const Tensor& right, const ExpertGroups& groups,
                             const Tensor& sum) {
  const Launcher on(left);
  const int64_t picks = groups.picks.numel();
  dispatch_dtype(left, [&]<typename T>(T) {
    on.launch(GroupedWeightGradient<T>{.picks = on(groups.picks),
                                       .offsets = on(groups.offsets),
                                       .left = on(left),
                                       .right = on(right),
                                       .sum = on.strided(sum),
                                       .expert_stride = sum.stride(0),
                                       .row_stride = sum.stride(1),
                                       .rows = static_cast<int>(sum.size(1)),
                                       .columns = static_cast<int>(sum.size(2)),
                                       .picks_per_left_row = static_cast<int>(picks / left.size(0)),
                                       .picks_per_right_row = static_cast<int>(picks / right.size(0))},
              {divide_up(sum.size(1), product_tile), divide_up(sum.size(2), product_tile), sum.size(0)});
  });
}

}  // namespace burnish::ops::cuda
