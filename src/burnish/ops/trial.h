#pragma once

// Runs each operator on random inputs, so that its back ends can be compared.

#include <ATen/CPUGeneratorImpl.h>

#include <span>
#include <string_view>

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/heads.h"

namespace burnish::ops {

struct TrialSizes {
  int64_t tokens = 0;
  int64_t width = 0;
  int64_t vocabulary = 0;
  AttentionShape heads;
};

/// One run of an operator on random inputs, which are the same in every trial of the same sizes and dtype.
struct RandomInputs : TrialSizes {
  Backend backend = Backend::plain;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
  at::Generator generator = at::detail::createCPUGenerator(0);

  /// Standard normal values in float32.
  Tensor floats(at::IntArrayRef shape) const { return at::randn(shape, generator, at::kFloat).to(device); }

  /// Standard normal values in the compute dtype.
  Tensor values(at::IntArrayRef shape) const { return floats(shape).to(dtype); }

  /// [tokens] int64, from `low` up to `high`.
  Tensor integers(int64_t low, int64_t high) const {
    return at::randint(low, high, {tokens}, generator, at::kLong).to(device);
  }

  /// A random permutation of the numbers below `count`.
  Tensor shuffled(int64_t count) const { return at::randperm(count, generator, at::kLong).to(device); }
};

/// `run` calls the operator in each of its modes, and returns every tensor that the calls wrote.
struct TrialOperator {
  std::string_view name;
  std::vector<Tensor> (*run)(const RandomInputs&);
};

std::span<const TrialOperator> trial_operators();

/// The largest difference, divided by the largest magnitude in `expected`. It is infinite for NaN, for
/// another shape or dtype, and for any difference between integers. The tensors may be on different devices.
double relative_error(const Tensor& actual, const Tensor& expected);

}  // namespace burnish::ops
