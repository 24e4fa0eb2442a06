#include "burnish/ops/grouped_matmul.h"

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {

void for_each_expert(const ExpertGroups& groups, const std::function<void(int64_t, const Tensor&)>& visit) {
  const std::vector<int64_t> offsets = to_vector<int64_t>(groups.offsets);
  for (int64_t expert = 0; expert + 1 < std::ssize(offsets); ++expert) {
    if (offsets[expert] < offsets[expert + 1])
      visit(expert, groups.picks.slice(0, offsets[expert], offsets[expert + 1]));
  }
}

Tensor rows_of(const Tensor& matrix, const Tensor& picks, const ExpertGroups& groups) {
  return matrix.index_select(0, picks.div(groups.picks.numel() / matrix.size(0), "floor"));
}

void grouped_matmul(const Tensor& left, const Tensor& right, const ExpertGroups& groups, const Tensor& out,
                    Write write) {
  for_each_expert(groups, [&](int64_t expert, const Tensor& picks) {
    const Tensor result = out.index_select(0, picks);
    matmul(Backend::plain, rows_of(left, picks, groups), right[expert], result, write);
    out.index_copy_(0, picks, result);
  });
}

void grouped_weight_gradient(const Tensor& left, const Tensor& right, const ExpertGroups& groups,
                             const Tensor& sum) {
  for_each_expert(groups, [&](int64_t expert, const Tensor& picks) {
    matmul(Backend::plain, rows_of(left, picks, groups).t(), rows_of(right, picks, groups), sum[expert],
           Write::add);
  });
}

}  // namespace plain

namespace {

void check_groups(const ExpertGroups& groups, at::IntArrayRef matrices) {
  require(matrices.size() == 3, "The experts' matrices must have 3 dimensions, but are {}.", matrices);
  check_tensor("The sorted picks", groups.picks, {groups.picks.numel()}, at::kLong);
  check_tensor("The experts' offsets", groups.offsets, {matrices[0] + 1}, at::kLong);
}

void check_rows(const Tensor& matrix, const ExpertGroups& groups, int64_t width, at::ScalarType dtype) {
  check_tensor("The input of the experts", matrix, {matrix.size(0), width}, dtype);
  const int64_t picks = groups.picks.numel();
  require(picks == 0 || (matrix.size(0) > 0 && picks % matrix.size(0) == 0),
          "{} rows cannot be shared among {} picks of experts.", matrix.size(0), picks);
}

}  // namespace

ExpertGroups group_by_expert(const Tensor& experts, int64_t count) {
  const auto [sorted, picks] = experts.flatten().to(at::kInt).sort(/*stable=*/true, 0, /*descending=*/false);
  return {picks, at::searchsorted(sorted, at::arange(count + 1, sorted.options()))};
}

void check_grouped_product(const Tensor& left, at::IntArrayRef right, const ExpertGroups& groups,
                           const Tensor& out) {
  check_groups(groups, right);
  const at::ScalarType dtype = compute_dtype("The input of the experts", left);
  check_rows(left, groups, right[1], dtype);
  check_tensor("The output of the experts", out, {groups.picks.numel(), right[2]}, dtype);
}

void grouped_matmul(Backend backend, const Tensor& left, const Tensor& right, const ExpertGroups& groups,
                    const Tensor& out, Write write) {
  check_grouped_product(left, right.sizes(), groups, out);
  require(right.scalar_type() == left.scalar_type() && (right.stride(1) == 1 || right.stride(2) == 1),
          "The experts' matrices are {} with the strides {}.", c10::toString(right.scalar_type()),
          right.strides());
  if (out.numel() == 0) return;
  dispatch(backend, plain::grouped_matmul, cpu::grouped_matmul, cuda::grouped_matmul)(left, right, groups,
                                                                                      out, write);
}

void grouped_weight_gradient(Backend backend, const Tensor& left, const Tensor& right,
                             const ExpertGroups& groups, const Tensor& sum) {
  check_groups(groups, sum.sizes());
  require(sum.scalar_type() == at::kFloat && sum.stride(2) == 1,
          "The experts' gradients must be float32, with contiguous rows.");
  check_rows(left, groups, sum.size(1), compute_dtype("The input of the experts", left));
  check_rows(right, groups, sum.size(2), left.scalar_type());
  if (groups.picks.numel() == 0) return;
  dispatch(backend, plain::grouped_weight_gradient, cpu::grouped_weight_gradient,
           cuda::grouped_weight_gradient)(left, right, groups, sum);
}

}  // namespace burnish::ops
