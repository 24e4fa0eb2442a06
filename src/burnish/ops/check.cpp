#include "burnish/ops/check.h"

#include <fmt/format.h>

#include "burnish/core/device.h"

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
  struct Precision {
    at::ScalarType dtype;
    const char* name;
    double tolerance;
  };
  // The 16-bit tolerances are two to four units in the last place.
  std::vector<Precision> precisions{{at::kFloat, "float32", 2e-5}};
  if (!device.is_cuda() || has_bfloat16(device)) precisions.push_back({at::kBFloat16, "bfloat16", 0x1p-6});
  if (backend == Backend::cuda) precisions.push_back({at::kHalf, "float16", 0x1p-9});
  for (const auto& [dtype, name, tolerance] : precisions) {
    Comparison comparison{.name = fmt::format("{}, {}", checked.name, name), .tolerance = tolerance};
    for (const TrialSizes& size : sizes) {
      comparison.error = std::max(comparison.error, trial_error(checked, {size, backend, device, dtype}));
    }
    comparisons.push_back(std::move(comparison));
  }
  return comparisons;
}

}  // namespace burnish::ops
