#include "burnish/ops/check.h"

#include <fmt/format.h>

namespace burnish::ops {
namespace {

double trial_error(const TrialOperator& checked, const RandomInputs& trial) {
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

std::vector<TrialSizes> check_sizes(bool with_real_model) {
  std::vector<TrialSizes> sizes{
      {0, 32, 33, {2, 1, 16}},  {1, 8, 7, {1, 1, 8}},       {31, 33, 1031, {6, 2, 24}},
      {32, 32, 64, {4, 4, 32}}, {33, 31, 257, {3, 1, 128}},
  };
  if (with_real_model) sizes.push_back({200, 576, 49152, {9, 3, 64}});
  return sizes;
}

std::vector<Comparison> compare_with_plain(const TrialOperator& checked, Backend backend, at::Device device,
                                           std::span<const TrialSizes> sizes) {
  std::vector<Comparison> comparisons;
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    // bfloat16 has 8 significant bits, so its tolerance is two to four units in the last place.
    const bool is_float32 = dtype == at::kFloat;
    Comparison comparison{.name = fmt::format("{}, {}", checked.name, is_float32 ? "float32" : "bfloat16"),
                          .tolerance = is_float32 ? 2e-5 : 0x1p-6};
    for (const TrialSizes& size : sizes) {
      comparison.error = std::max(comparison.error, trial_error(checked, {size, backend, device, dtype}));
    }
    comparisons.push_back(std::move(comparison));
  }
  return comparisons;
}

}  // namespace burnish::ops
