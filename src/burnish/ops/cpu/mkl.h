#pragma once

// Matrix products with a float32 result, by the MKL inside LibTorch. ATen has no CPU product from bfloat16 to
// float32, and may lower the precision of a float32 product if the process asks for that.

#include "burnish/ops/matmul.h"

namespace burnish::ops::cpu {

/// Whether LibTorch has MKL, and the matrices have strides that BLAS accepts.
bool mkl_can_multiply(const Tensor& left, const Tensor& right, const Tensor& out);

void mkl_matmul(const Tensor& left, const Tensor& right, const Tensor& out, Write write);

}  // namespace burnish::ops::cpu
