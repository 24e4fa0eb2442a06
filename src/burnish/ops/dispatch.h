#pragma once

// Helpers with which each operator checks its arguments and dispatches to a back end.

#include <string_view>

#include "burnish/core/error.h"
#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/cpu/operators.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops {

template <typename Function>
Function* dispatch(Backend backend, Function* on_plain, Function* on_cpu, Function* on_cuda) {
  if (backend == Backend::cpu) return on_cpu;
  return backend == Backend::cuda ? on_cuda : on_plain;
}

/// Returns the tensor's dtype, and throws unless it is float32, bfloat16 or float16.
at::ScalarType compute_dtype(std::string_view name, const Tensor& tensor);

/// Throws unless the tensor is contiguous and has this shape and dtype. Kernels do no checks of their own.
void check_tensor(std::string_view name, const Tensor& tensor, at::IntArrayRef shape, at::ScalarType dtype);

/// Like `check_tensor`, but also accepts an undefined tensor.
void check_optional_tensor(std::string_view name, const Tensor& tensor, at::IntArrayRef shape,
                           at::ScalarType dtype);

/// Checks that the head counts are valid and that `qkv` is [tokens, heads.qkv_width()].
void check_qkv(const Tensor& qkv, AttentionShape heads);

void check_rotation(const Tensor& rotation, int64_t tokens, AttentionShape heads);
void check_cache(const LayerCache& cache, AttentionShape heads, at::ScalarType dtype);

}  // namespace burnish::ops
