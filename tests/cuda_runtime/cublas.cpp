// cuBLAS and cuBLASLt: their rules for leading dimensions, and a count of one kernel for each product.

#include <library_types.h>

#include <algorithm>

#include "kernels.h"

namespace stand_in {
namespace {

enum Status { success = 0, not_initialized = 1, invalid_value = 7, execution_failed = 13 };

struct Handle {
  cudaStream_t stream = nullptr;
};

/// In column-major order, as it is stored.
struct Layout {
  int64_t rows;
  int64_t leading_dimension;
};

struct TypedLayout : Layout {
  cudaDataType type;
};

Status multiply(cudaStream_t stream, cudaDataType type, std::initializer_list<Layout> matrices) {
  for (const auto [rows, leading_dimension] : matrices) {
    if (leading_dimension >= std::max<int64_t>(rows, 1)) continue;
    reject(cudaSuccess, "a leading dimension of " + std::to_string(leading_dimension) + " for a matrix of " +
                            std::to_string(rows) + " rows");
    return invalid_value;
  }
  const char* name = type == CUDA_R_32F ? "cuBLAS float32" : "cuBLAS 16-bit";
  return launch_library_kernel(stream, name) == cudaSuccess ? success : execution_failed;
}

}  // namespace

extern "C" {

Status cublasCreate_v2(Handle** handle) {
  if (is_capturing()) {
    reject(cudaSuccess, "cublasCreate during graph capture");
    return not_initialized;
  }
  *handle = new Handle();
  return success;
}

Status cublasDestroy_v2(Handle* handle) {
  delete handle;
  return success;
}

Status cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return success;
}

// In these signatures an unnamed pointer is a scalar factor or a matrix, and an unnamed integer is a type or
// a batch's stride. Later parameters are left out.

Status cublasGemmEx(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k, void*, void*,
                    cudaDataType type, int lda, void*, int, int ldb, void*, void*, int, int ldc) {
  return multiply(handle->stream, type, {{transposes_a ? k : m, lda}, {transposes_b ? n : k, ldb}, {m, ldc}});
}

Status cublasSgemm_v2(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k, void*, void*,
                      int lda, void*, int ldb, void*, void*, int ldc) {
  return multiply(handle->stream, CUDA_R_32F,
                  {{transposes_a ? k : m, lda}, {transposes_b ? n : k, ldb}, {m, ldc}});
}

Status cublasGemmStridedBatchedEx(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k,
                                  void*, void*, cudaDataType type, int lda, int64_t, void*, int, int ldb,
                                  int64_t, void*, void*, int, int ldc) {
  return multiply(handle->stream, type, {{transposes_a ? k : m, lda}, {transposes_b ? n : k, ldb}, {m, ldc}});
}

Status cublasSgemmStridedBatched(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k,
                                 void*, void*, int lda, int64_t, void*, int ldb, int64_t, void*, void*,
                                 int ldc) {
  return multiply(handle->stream, CUDA_R_32F,
                  {{transposes_a ? k : m, lda}, {transposes_b ? n : k, ldb}, {m, ldc}});
}

Status cublasSgemv_v2(Handle* handle, int /*transposes*/, int m, int /*n*/, void*, void*, int lda) {
  return multiply(handle->stream, CUDA_R_32F, {{m, lda}});
}

Status cublasSdot_v2(Handle* handle) {
  return multiply(handle->stream, CUDA_R_32F, {});
}

Status cublasLtMatmul(void* /*handle*/, void* /*description*/, void*, void*, const TypedLayout* a, void*,
                      const TypedLayout* b, void*, void*, const TypedLayout* c, void*, const TypedLayout* d,
                      void* /*algorithm*/, void* /*workspace*/, size_t /*workspace_bytes*/,
                      cudaStream_t stream) {
  return multiply(stream, a->type, {*a, *b, *c, *d});
}

Status cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*description*/, void*, void*, void*, void*,
                                      void* /*preference*/, int /*wanted*/, void* /*results*/, int* found) {
  *found = 1;
  return success;
}

Status cublasLtMatrixLayoutCreate(TypedLayout** layout, cudaDataType type, int64_t rows, int64_t /*columns*/,
                                  int64_t leading_dimension) {
  *layout = new TypedLayout{{rows, leading_dimension}, type};
  return success;
}

Status cublasLtMatrixLayoutDestroy(TypedLayout* layout) {
  delete layout;
  return success;
}

Status cublasGetMathMode(Handle* /*handle*/, int* mode) {
  *mode = 0;
  return success;
}

// The rest change nothing that the stand-in models.
#define SUCCEEDS(name) \
  Status name() {      \
    return success;    \
  }

SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

}  // extern "C"
}  // namespace stand_in
