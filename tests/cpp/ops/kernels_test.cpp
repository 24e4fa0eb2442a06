#include <cmath>

#include "burnish/ops/check.h"
#include "burnish/ops/cpu/mkl.h"
#include "burnish/ops/matmul.h"
#include "ops/each_backend.h"

namespace burnish::ops {
namespace {

void expect_plain_results(std::span<const TrialSizes> sizes) {
  for (const TrialOperator& checked : trial_operators()) {
    for (const Comparison& comparison : compare_with_plain(checked, fused_backend(), test_device(), sizes)) {
      EXPECT_LE(comparison.error, comparison.tolerance) << comparison.name;
    }
  }
}

TEST(Kernels, PassTheCheck) {
  expect_plain_results(check_sizes(/*with_real_model=*/false));
}

TEST(Kernels, EqualTheirDefinitionsAcrossThreadsAndOnOddHeads) {
  expect_plain_results(std::vector<TrialSizes>{{9, 3, 1, {2, 2, 2}}, {300, 130, 2100, {4, 2, 70}}});
}

TEST(Kernels, GiveTheSameBitsOnEveryRun) {
  const TrialSizes sizes{300, 130, 500, {4, 2, 16}};
  for (const TrialOperator& checked : trial_operators()) {
    // On a GPU, attention's backward pass uses atomic additions unless full_determinism is set.
    if (test_device().is_cuda() && checked.name == "attention") continue;
    const auto first = checked.run({sizes, fused_backend(), test_device()});
    const auto second = checked.run({sizes, fused_backend(), test_device()});
    for (size_t index = 0; index < first.size(); ++index) {
      EXPECT_TRUE(at::equal(first[index], second[index])) << checked.name;
    }
  }
}

TEST(RelativeError, IsInfiniteForWhatNoToleranceShouldPass) {
  const Tensor ones = at::ones({3});
  EXPECT_NEAR(relative_error(ones * 5, ones * 4), 0.25, 1e-7);
  EXPECT_EQ(relative_error(ones * NAN, ones), INFINITY);
  EXPECT_EQ(relative_error(ones, at::ones({1})), INFINITY);
  EXPECT_EQ(relative_error(ones.to(at::kLong) * 999999, ones.to(at::kLong) * 1000000), INFINITY);
}

/// Small whole numbers, whose products are exact, in a slice of a wider matrix that may be transposed.
Tensor exact_matrix(const RandomInputs& random, int64_t rows, int64_t columns, at::ScalarType dtype) {
  const auto choices = to_vector<int64_t>(random.shuffled(6));
  const bool is_transposed = choices[0] % 2 == 1;
  if (is_transposed) std::swap(rows, columns);
  const Tensor slice =
      (random.floats({rows, columns + 6}) * 4).round().to(dtype).narrow(1, choices[1], columns);
  return is_transposed ? slice.t() : slice;
}

using Products = EachBackend;

TEST_P(Products, AreExactInEveryLayoutWithAFloat32Result) {
  const std::vector<std::array<int64_t, 3>> shapes{{1, 1, 1},       {5, 0, 7},       {1, 64, 200},
                                                   {7, 33, 95},     {32, 2500, 70},  {150, 900, 420},
                                                   {200, 210, 230}, {1000, 1500, 20}};
  for (const auto& [rows, inner, columns] : shapes) {
    for (int attempt = 0; attempt < 12; ++attempt) {
      const at::ScalarType dtype = attempt % 2 == 0 ? at::kFloat : at::kBFloat16;
      const Write write = attempt % 4 < 2 ? Write::add : Write::replace;
      const Tensor left = exact_matrix(random, rows, inner, dtype);
      const Tensor right = exact_matrix(random, inner, columns, dtype);
      const Tensor out = exact_matrix(random, rows, columns, at::kFloat);
      const Tensor expected =
          at::addmm(out, left.to(at::kFloat), right.to(at::kFloat), write == Write::add ? 1 : 0);
      matmul(backend, left, right, out, write);
      EXPECT_TRUE(at::equal(out, expected))
          << rows << " x " << inner << " x " << columns << ", attempt " << attempt;
    }
  }
}

TEST_P(Products, AreExactForEveryWidthOfTheLastTile) {
  for (int64_t columns = 1; columns <= 130; ++columns) {
    const at::ScalarType dtype = columns % 3 == 0 ? at::kBFloat16 : at::kFloat;
    const Tensor left = exact_matrix(random, 301, 19, dtype);
    const Tensor right = exact_matrix(random, 19, columns, dtype);
    const Tensor out = exact_matrix(random, 301, columns, at::kFloat);
    const Tensor expected = at::addmm(out, left.to(at::kFloat), right.to(at::kFloat));
    matmul(backend, left, right, out, Write::add);
    EXPECT_TRUE(at::equal(out, expected)) << columns << " columns";
  }
}

TEST_P(Products, AreExactForEveryFewRowsTimesAWeight) {
  for (int64_t rows = 1; rows <= 14; ++rows) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const Write write = rows % 2 == 0 ? Write::add : Write::replace;
      const Tensor input = exact_matrix(random, rows, 288, dtype).contiguous();
      const Tensor weight = exact_matrix(random, 400 + rows, 288, dtype).contiguous();
      const Tensor out = exact_matrix(random, rows, 400 + rows, at::kFloat);
      const Tensor expected =
          at::addmm(out, input.to(at::kFloat), weight.t().to(at::kFloat), write == Write::add ? 1 : 0);
      matmul(backend, input, weight.t(), out, write);
      EXPECT_TRUE(at::equal(out, expected)) << rows << " rows of " << dtype;
    }
  }
}

TEST_P(Products, RefuseFactorsThatDoNotFit) {
  const Tensor square = at::ones({2, 2}, device);
  EXPECT_THROW(matmul(backend, square, at::ones({3, 2}, device), square.clone(), Write::add), Error);
  EXPECT_THROW(matmul(backend, square, square.to(at::kBFloat16), square.clone(), Write::add), Error);
}

// Only Intel's processors take this path by themselves.
TEST_P(Products, AreExactThroughMklInEveryLayoutThatItAccepts) {
  if (!device.is_cpu() || !at::hasMKL()) GTEST_SKIP() << "MKL runs only on an x86 CPU.";
  int accepted = 0;
  for (int attempt = 0; attempt < 200; ++attempt) {
    const at::ScalarType dtype = attempt % 2 == 0 ? at::kFloat : at::kBFloat16;
    const Write write = attempt % 4 < 2 ? Write::add : Write::replace;
    const int64_t rows = 1 + attempt % 7 * 33, inner = 1 + attempt % 5 * 51, columns = 1 + attempt % 3 * 100;
    const Tensor left = exact_matrix(random, rows, inner, dtype);
    const Tensor right = exact_matrix(random, inner, columns, dtype);
    const Tensor out = exact_matrix(random, rows, columns, at::kFloat);
    if (!cpu::mkl_can_multiply(left, right, out)) continue;
    ++accepted;
    const Tensor expected =
        at::addmm(out, left.to(at::kFloat), right.to(at::kFloat), write == Write::add ? 1 : 0);
    if (write == Write::replace) out.fill_(NAN);
    cpu::mkl_matmul(left, right, out, write);
    EXPECT_TRUE(at::equal(out, expected)) << "attempt " << attempt;
  }
  EXPECT_GT(accepted, 20);
}

INSTANTIATE_TEST_SUITE_P(, Products, both_backends(), backend_name);

}  // namespace
}  // namespace burnish::ops
