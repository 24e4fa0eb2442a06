#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops::cuda {

void grouped_matmul(const Tensor& left, const Tensor& right, const ExpertGroups& groups, const Tensor& out,
                    Write write) {
  const Launcher on(left);
  const int64_t picks = groups.picks.numel();
  const int64_t experts = right.size(0);
  dispatch_dtype(left, [&]<typename T>(T) {
    on.launch(GroupedMatmul<T>{.picks = on(groups.picks),
                               .offsets = on(groups.offsets),
                               .left = on(left),
                               .right = on.strided(right),
                               .out = on(out),
                               .expert_stride = right.stride(0),
                               .inner_stride = right.stride(1),
                               .column_stride = right.stride(2),
                               .experts = static_cast<int>(experts),
                               .inner = static_cast<int>(right.size(1)),
                               .columns = static_cast<int>(right.size(2)),
                               .picks_per_row = static_cast<int>(picks / left.size(0)),
                               .adds = write == Write::add},
              {picks / product_tile + experts, divide_up(right.size(2), product_tile)});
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
