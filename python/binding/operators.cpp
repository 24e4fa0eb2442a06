// Single operators, which the benchmarks time apart from a model.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "burnish/ops/head.h"
#include "burnish/ops/matmul.h"
#include "options.h"
#include "parts.h"

namespace burnish {
namespace {

std::pair<Tensor, Tensor> head_cross_entropy(const Tensor& hidden, const Tensor& weight,
                                             const Tensor& targets, const Tensor& weight_gradient,
                                             int64_t chunk_tokens) {
  const auto of_mean_loss = [&](int64_t /*first*/, const ops::TokenScores& scores) {
    const double share = 1 / static_cast<double>(hidden.size(0));
    return ops::ScoreGradients{.log_probs = at::full_like(scores.log_probs, -share), .entropy = {}};
  };
  const ops::HeadBackward head = ops::head_backward(
      ops::choose_backend(hidden.device(), /*use_fused_kernels=*/true),
      {.hidden = hidden, .weight = weight, .targets = targets, .chunk_tokens = chunk_tokens}, of_mean_loss,
      weight_gradient);
  return {-head.scores.log_probs.mean(), head.hidden_gradient};
}

void matmul(const Tensor& left, const Tensor& right, const Tensor& out) {
  ops::matmul(ops::choose_backend(left.device(), /*use_fused_kernels=*/true), left, right, out,
              ops::Write::replace);
}

}  // namespace

void bind_operators(pybind11::module_& module) {
  using namespace pybind11::literals;
  module.def("head_cross_entropy", &head_cross_entropy, "hidden"_a, "weight"_a, "targets"_a,
             "weight_gradient"_a, "chunk_tokens"_a, WithoutGil());
  module.def("matmul", &matmul, "left"_a, "right"_a, "out"_a, WithoutGil());
}

}  // namespace burnish
