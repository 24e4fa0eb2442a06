#pragma once

#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

enum class Write { replace, add };

/// out = left · right, or out += left · right.
///
/// left [rows, inner] and right [inner, columns] are in the compute dtype. Either may be transposed, and each
/// of the three may be a slice of a wider matrix. out [rows, columns] is in the compute dtype or float32. A
/// float32 `out` is never rounded to bfloat16 as an intermediate step.
void matmul(Backend backend, const Tensor& left, const Tensor& right, const Tensor& out, Write write);

/// out = input · weightᵀ + bias, for input [tokens, in], weight [out, in] and an optional bias [out].
/// Dtypes and slices are as in `matmul`.
void linear(Backend backend, const Tensor& input, const Tensor& weight, const Tensor& bias,
            const Tensor& out);

}  // namespace burnish::ops
