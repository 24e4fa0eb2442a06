#include "burnish/ops/cpu/mkl.h"

#include <limits>

extern "C" {
using BlasGemm = void(const char* transpose_a, const char* transpose_b, const int* m, const int* n,
                      const int* k, const float* alpha, const void* a, const int* lda, const void* b,
                      const int* ldb, const float* beta, float* c, const int* ldc);

// These are null in a LibTorch that was built without MKL.
[[gnu::weak]] BlasGemm sgemm_;
[[gnu::weak]] BlasGemm gemm_bf16bf16f32_;
}

namespace burnish::ops::cpu {
namespace {

/// A matrix's transpose, as column-major BLAS takes it.
struct BlasMatrix {
  char transpose;
  int leading_dimension;  ///< 0 if BLAS cannot read the matrix.

  explicit BlasMatrix(const Tensor& matrix) : transpose(matrix.stride(1) == 1 ? 'N' : 'T') {
    const int64_t inner = transpose == 'N' ? 1 : 0;
    const int64_t stride = matrix.stride(1 - inner);
    const bool is_valid = matrix.numel() > 0 && matrix.stride(inner) == 1 && stride >= matrix.size(inner) &&
                          std::max(stride, matrix.size(1 - inner)) <= std::numeric_limits<int>::max();
    leading_dimension = is_valid ? static_cast<int>(stride) : 0;
  }
};

}  // namespace

bool mkl_can_multiply(const Tensor& left, const Tensor& right, const Tensor& out) {
  const auto is_readable = [](const Tensor& matrix) { return BlasMatrix(matrix).leading_dimension > 0; };
  return gemm_bf16bf16f32_ != nullptr && sgemm_ != nullptr && out.scalar_type() == at::kFloat &&
         out.stride(1) == 1 && is_readable(left) && is_readable(right) && is_readable(out);
}

void mkl_matmul(const Tensor& left, const Tensor& right, const Tensor& out, Write write) {
  // BLAS computes outᵀ = rightᵀ · leftᵀ.
  const BlasMatrix a(right), b(left), c(out);
  const int m = out.size(1), n = out.size(0), k = left.size(1);
  const float alpha = 1, beta = write == Write::add ? 1 : 0;
  BlasGemm* const gemm = left.scalar_type() == at::kBFloat16 ? gemm_bf16bf16f32_ : sgemm_;
  gemm(&a.transpose, &b.transpose, &m, &n, &k, &alpha, right.data_ptr(), &a.leading_dimension,
       left.data_ptr(), &b.leading_dimension, &beta, out.data_ptr<float>(), &c.leading_dimension);
}

}  // namespace burnish::ops::cpu
