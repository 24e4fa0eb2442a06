#include "burnish/ops/check.h"

#include <fmt/format.h>

#include <cmath>

#include "burnish/ops/trial.h"

namespace burnish::ops {
namespace {

double trial_error(const TrialOperator& checked, const Trial& trial) {
  const std::vector<Tensor> actual = checked.run(trial);
  const std::vector<Tensor> expected =
      checked.run({TrialSizes(trial), Backend::plain, trial.device, trial.dtype});
  double error = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error = std::max(error, relative_error(actual[index], expected[index]));
  }
  return error;
}

}  // namespace

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.sizes() != expected.sizes() || actual.dtype() != expected.dtype()) return INFINITY;
  if (at::equal(actual, expected)) return 0;
  if (!expected.is_floating_point()) return INFINITY;
  const Tensor wide = expected.to(at::kFloat);
  const auto error = ((actual - wide).abs().max() / wide.abs().max()).item<float>();
  return std::isnan(error) ? INFINITY : error;
}

std::vector<Comparison> compare_operators(Backend backend, at::Device device,
                                          std::span<const TrialSizes> sizes) {
  std::vector<Comparison> comparisons;
  for (const TrialOperator& checked : trial_operators()) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      // bfloat16 has 8 bits, so this allows between two and four of its steps.
      const bool is_wide = dtype == at::kFloat;
      Comparison comparison{.name = fmt::format("{}, {}", checked.name, is_wide ? "float32" : "bfloat16"),
                            .tolerance = is_wide ? 2e-5 : 0x1p-6};
      for (const TrialSizes& size : sizes) {
        comparison.error = std::max(comparison.error, trial_error(checked, {size, backend, device, dtype}));
      }
      comparisons.push_back(std::move(comparison));
    }
  }
  return comparisons;
}

std::vector<Comparison> check_operators(Backend backend, c10::Device device, bool real_sizes) {
  std::vector<TrialSizes> sizes{
      {0, 32, 33, {2, 1, 16}},  {1, 8, 7, {1, 1, 8}},       {31, 33, 1031, {6, 2, 24}},
      {32, 32, 64, {4, 4, 32}}, {33, 31, 257, {3, 1, 128}},
  };
  if (real_sizes) sizes.push_back({200, 576, 49152, {9, 3, 64}});  // SmolLM2-135M
  return compare_operators(backend, device, sizes);
}

}  // namespace burnish::ops
