// Single operators, for the benchmarks and `burnish check`.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings.h"
#include "burnish/ops/check.h"
#include "burnish/ops/head.h"
#include "burnish/ops/matmul.h"
#include "options.h"

namespace burnish {
namespace {

std::pair<Tensor, Tensor> head_cross_entropy(const Tensor& hidden, const Tensor& weight,
                                             const Tensor& targets, const Tensor& weight_gradient,
                                             int64_t chunk_tokens) {
  const auto mean_loss_gradients = [&](int64_t /*first*/, const ops::TokenScores& scores) {
    const double share = 1 / static_cast<double>(hidden.size(0));
    return ops::ScoreGradients{.log_probs = at::full_like(scores.log_probs, -share), .entropy = {}};
  };
  const ops::HeadBackward head = ops::head_backward(
      ops::choose_backend(hidden.device(), /*use_fused_kernels=*/true),
      {.hidden = hidden, .weight = weight, .targets = targets, .chunk_tokens = chunk_tokens},
      mean_loss_gradients, weight_gradient);
  return {-head.scores.log_probs.mean(), head.hidden_gradient};
}

void matmul(const Tensor& left, const Tensor& right, const Tensor& out) {
  ops::matmul(ops::choose_backend(left.device(), /*use_fused_kernels=*/true), left, right, out,
              ops::Write::replace);
}

std::vector<std::string_view> operator_names() {
  std::vector<std::string_view> names;
  for (const ops::TrialOperator& checked : ops::trial_operators()) names.push_back(checked.name);
  return names;
}

std::vector<std::tuple<std::string, double, double>> check_operator(const std::string& name,
                                                                    const std::string& device_name) {
  const auto operators = ops::trial_operators();
  const auto checked = std::ranges::find(operators, name, &ops::TrialOperator::name);
  require(checked != operators.end(), "There is no operator named {}.", name);
  const at::Device device(device_name);
  const ops::Backend backend = ops::choose_backend(device, /*use_fused_kernels=*/true);
  std::vector<std::tuple<std::string, double, double>> rows;
  for (const ops::Comparison& row :
       ops::compare_with_plain(*checked, backend, device, ops::check_sizes(/*with_real_model=*/true))) {
    rows.emplace_back(row.name, row.error, row.tolerance);
  }
  return rows;
}

}  // namespace

void bind_operators(pybind11::module_& module) {
  using namespace pybind11::literals;
  module.def("head_cross_entropy", &head_cross_entropy, "hidden"_a, "weight"_a, "targets"_a,
             "weight_gradient"_a, "chunk_tokens"_a, WithoutGil());
  module.def("matmul", &matmul, "left"_a, "right"_a, "out"_a, WithoutGil());
  module.def("operator_names", &operator_names);
  module.def("check_operator", &check_operator, "name"_a, "device"_a, WithoutGil());
}

}  // namespace burnish
