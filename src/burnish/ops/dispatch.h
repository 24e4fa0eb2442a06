#pragma once

// What each operator's source file uses to check its arguments and to reach a back end.

#include <string_view>

#include "burnish/core/error.h"
#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/cpu/operators.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops {

template <typename Function>
Function* pick(Backend backend, Function* on_plain, Function* on_cpu, Function* on_cuda) {
  if (backend == Backend::cpu) return on_cpu;
  return backend == Backend::cuda ? on_cuda : on_plain;
}

/// The tensor's dtype, which must be float32 or bfloat16.
at::ScalarType compute_dtype(std::string_view name, const Tensor& tensor);

/// Kernels trust their pointers, so this throws unless the tensor is contiguous, with this shape and dtype.
void expect(std::string_view name, const Tensor& tensor, at::IntArrayRef shape, at::ScalarType dtype);

/// `expect`, unless the tensor is absent.
void expect_optional(std::string_view name, const Tensor& tensor, at::IntArrayRef shape,
                     at::ScalarType dtype);

/// Checks a [tokens, heads.qkv_width()] tensor, and the heads themselves.
void expect_qkv(const Tensor& qkv, Heads heads);

void expect_cache(const LayerCache& cache, Heads heads, at::ScalarType dtype);

}  // namespace burnish::ops
